"""`offerd local`."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from offerd.cli.options import Parser, checked
from offerd.client.connection.config import DEFAULT_PORT, default_master
from offerd.local.cluster import LocalCluster, agent_flags
from offerd.model.parsers import port_number

FIRST_TASK_PORT, LAST_TASK_PORT = 31000, 32000


def main(arguments: Sequence[str]) -> None:
    parser = Parser("local", epilog="Ctrl-C stops the cluster, kills its tasks and removes its files.")
    parser.add_argument(
        "--port", type=checked(port_number), default=DEFAULT_PORT, help="the master's port; 0 takes a free one"
    )
    parser.add_argument("--weights", help="the weights of roles, such as web=3,batch=1")
    parser.add_argument("--no-jobs", dest="jobs", action="store_false", help="run without the jobs framework")
    parser.add_local_cluster()
    options = parser.parse_args(arguments)
    with local_cluster(options, port=options.port, weights=options.weights, jobs=options.jobs) as cluster:
        import asyncio

        asyncio.run(_serve(cluster))


@contextmanager
def local_cluster(options: argparse.Namespace, **master_flags: object) -> Iterator[LocalCluster]:
    """Start the cluster that the options describe, without waiting for it, and remove it at the end of the block."""
    count = options.agents or 1
    share, agents = (LAST_TASK_PORT - FIRST_TASK_PORT) // count, []
    for index in range(count):
        ports = range(FIRST_TASK_PORT + index * share, FIRST_TASK_PORT + (index + 1) * share)
        agents.append(agent_flags(index + 1, options.resources, options.attributes, ports if count > 1 else None))
        if options.secrets_dir:
            agents[-1].append(f"--secrets_dir={options.secrets_dir}")
    os.environ.pop("OFFERD_CA_FILE", None)  # With this set, the client would speak TLS to the local cluster.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with closing(
        LocalCluster({name: value for name, value in master_flags.items() if value is not None}, agents)
    ) as cluster:
        # `Interrupts` unblocks these. Until then, an exception that a signal raises inside an import could be lost.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        yield cluster


async def _serve(cluster: LocalCluster) -> None:
    from offerd.cli.terminal.interrupts import Interrupts
    from offerd.client.racing import race

    await race(Interrupts().next(), _announce_and_watch(cluster))


async def _announce_and_watch(cluster: LocalCluster) -> signal.Signals:
    await cluster.ready()
    print(
        f"The cluster is up at {cluster.master}, until Ctrl-C stops it.\n"
        f"  Dashboard           http://{cluster.master}/\n"
        f"  Logs and sandboxes  {cluster.directory}\n"
        f"{_what_to_try(cluster.master)}",
        flush=True,
    )
    await cluster.failure()


def _what_to_try(master: str) -> str:
    setting = f"  export OFFERD_MASTER={master}\n" * (default_master() != master)
    return f"In another terminal, try:\n{setting}  offerd run -- echo hello"
