"""`offerd local`."""

import signal
from collections.abc import Sequence

from offerd.cli.local_cluster import LocalCluster
from offerd.cli.options import Parser, checked
from offerd.client.connection.config import DEFAULT_PORT, default_master
from offerd.model.parsers import port_number


def main(arguments: Sequence[str]) -> int:
    parser = Parser("local", epilog="Ctrl-C stops the cluster, kills its tasks and removes its files.")
    parser.add_argument(
        "--port", type=checked(port_number), default=DEFAULT_PORT, help="the master's; 0 takes a free one"
    )
    parser.add_argument("--weights", help="of roles, such as web=3,batch=1")
    parser.add_local_cluster()
    options = parser.parse_args(arguments)
    with LocalCluster(options, port=options.port, weights=options.weights) as cluster:
        import asyncio

        asyncio.run(_serve(cluster))
    return 0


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
        f"{_invitation(cluster.master)}",
        flush=True,
    )
    await cluster.failure()


def _invitation(master: str) -> str:
    setting = f"  export OFFERD_MASTER={master}\n" * (default_master() != master)
    return f"In another terminal, try:\n{setting}  offerd run -- echo hello"
