"""Puts an agent together, and runs it until it is stopped."""

import ipaddress
import random
import signal
from functools import partial
from pathlib import Path

import structlog

from offerd.agent import recovery
from offerd.agent.executors import reports
from offerd.agent.protocol import messages, shutdown
from offerd.agent.state.agent import Agent, AgentConfig, DaemonHooks
from offerd.agent.state.footprints import disk_root, volumes_in
from offerd.daemons.agent import executor_v0
from offerd.daemons.agent.access import AgentAccess
from offerd.daemons.agent.authorizer import executor_secrets
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.agent.master_contact import Authentication, follow_masters, on_token_key, resolve_master
from offerd.daemons.agent.operator_api.containers import ContainerWaits
from offerd.daemons.agent.routes import add_routes
from offerd.daemons.agent.runtime_setup import build_host, native_library_variables
from offerd.daemons.agent.senders import Senders
from offerd.daemons.agent.tls import adapt_tls, executor_variables
from offerd.daemons.flags.credential_files import read_credential
from offerd.daemons.shell import Shell, run_daemon
from offerd.model.access.credentials import Credential
from offerd.model.access.users import AGENT_PREFIX
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.text_forms import parse_attributes
from offerd.net.auth.login_tokens import TokenReader
from offerd.net.interfaces import interface_with
from offerd.net.libprocess.transport import by_full_name
from offerd.runtime.detection import agent_resources
from offerd.runtime.host import LinuxHost
from offerd.runtime.probes import NetworkProber
from offerd.runtime.uploads.reader import UploadReader
from offerd.store.zookeeper.address import ZkAddress
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.internal_pb2 import TokenKeyMessage, UploadPieceMessage

log = structlog.get_logger()


def run(flags: AgentFlags) -> None:
    # Whatever can be wrong with the flags alone is found before the work directory is touched.
    attributes = parse_attributes(flags.attributes or "")
    master = "" if isinstance(flags.master, ZkAddress) else resolve_master(*flags.master)
    credential = read_credential(flags.credential) if flags.credential else None
    host = build_host(flags, flags.resources or "", flags.default_role)
    run_daemon(flags, partial(_serve, flags, attributes, master, credential, host))


async def _serve(
    flags: AgentFlags, attributes: list[pb.Attribute], master: str, credential: Credential | None, host: LinuxHost
) -> None:
    logins = TokenReader(lambda: agent.id)
    access = AgentAccess(flags, logins, bool(credential and credential.principal.startswith(AGENT_PREFIX)))
    with_agent_rules = partial(adapt_tls, flags, master, lambda: agent.config.master)
    shell = Shell(flags, access, "slave(1)", "agent.sqlite3", host.open_store, with_agent_rules)
    config = _config(flags, shell, attributes, master, host.gpus.detected)
    waits = ContainerWaits()
    hooks = DaemonHooks(
        authenticate=Authentication(shell, credential) if credential else DaemonHooks.authenticate,
        secrets_for=partial(executor_secrets, access.authenticator.token_key),
        on_executor_terminated=waits.on_executor_terminated,
        on_container_changed=waits.on_container_changed,
        on_stopped=shell.stop,
    )
    prober, entropy = NetworkProber(host.open_socket), random.Random()
    agent: Agent = Agent(config, shell.clock, shell.store, shell.transport, host, prober, entropy, hooks)
    cleanup = flags.recover == "cleanup"
    recovery.restore(agent, check=not cleanup)
    _add_message_handlers(shell, agent, access, logins, host.staging.reader)
    add_routes(flags, shell, agent, host, access, waits)

    processes = await host.connect()
    if cleanup:
        recovery.clean_up(agent, processes)
    else:
        recovery.start(agent, processes, host.supervisor.history)
    host.volumes.empty_trash({"", *map(disk_root, agent.declared.scalars)})
    host.volumes.recover(volumes_in(agent.total))
    shell.loop.add_signal_handler(signal.SIGUSR1, shutdown.leave, agent)
    shell.run_in_background(_follow_supervisor(host, agent))
    shell.run_in_background(host.run_housekeeping())
    shell.run_in_background(host.staging.reader.keep_asking(agent.send))
    if isinstance(flags.master, ZkAddress):
        shell.run_in_background(follow_masters(shell, agent, flags.master, flags.zk_session_timeout))
    try:
        await shell.serve(partial(_stop_gently_on_signals, shell, agent))
    finally:
        await host.supervisor.close(wait_for_exit=not (agent.executors or agent.containers))


def _config(flags: AgentFlags, shell: Shell, attributes: list[pb.Attribute], master: str, gpus: int) -> AgentConfig:
    resources = to_messages(agent_resources(flags.resources or "", flags.default_role, flags.work_dir, gpus))
    info = pb.AgentInfo(
        hostname=shell.hostname, port=shell.port, resources=resources, attributes=attributes, domain=shell.domain
    )
    # An executor on the v0 driver listens too: where the agent does, and not on every interface.
    inherited = {} if ipaddress.ip_address(flags.ip).is_unspecified else {"LIBPROCESS_IP": flags.ip}
    inherited |= native_library_variables()
    return AgentConfig(
        info=info,
        pid=shell.pid,
        master=master,
        interface=interface_with(shell.ip),
        environment={**inherited, **executor_variables(flags), **(flags.executor_environment_variables or {})},
        default_container=flags.default_container_info,
        acls=flags.acls,
        boot_id=Path("/proc/sys/kernel/random/boot_id").read_text(),
        switch_user=flags.switch_user,
        additive=flags.reconfiguration_policy == "additive",
        registration_backoff_factor=flags.registration_backoff_factor,
        executor_registration_timeout=flags.executor_registration_timeout,
        executor_reregistration_timeout=flags.executor_reregistration_timeout,
        executor_shutdown_grace_period=flags.executor_shutdown_grace_period,
        docker_stop_timeout=flags.docker_stop_timeout,
        recovery_timeout=flags.recovery_timeout,
        max_completed_executors_per_framework=flags.max_completed_executors_per_framework,
    )


def _add_message_handlers(
    shell: Shell, agent: Agent, access: AgentAccess, logins: TokenReader, uploads: UploadReader
) -> None:
    senders = Senders(access, agent, shell.transport if shell.tls and shell.tls.proves_peers else None)
    orders = messages.handlers(agent) | by_full_name({TokenKeyMessage: partial(on_token_key, shell, logins)})
    orders |= by_full_name({UploadPieceMessage: uploads.on_piece})
    shell.transport.handle(orders | executor_v0.handlers(agent))
    shell.transport.authorize(senders.authorizers(orders), unhandled=senders.from_masters_machine)
    shell.transport.handle_exits(partial(messages.on_exit, agent))


def _stop_gently_on_signals(shell: Shell, agent: Agent) -> None:
    """The first signal gives tasks their grace period. The second stops the agent, and the supervisor kills them."""

    def on_signal(number: int) -> None:
        shell.loop.add_signal_handler(number, shell.stop)
        shutdown.stop(agent)

    for number in (signal.SIGTERM, signal.SIGINT):
        shell.loop.add_signal_handler(number, on_signal, number)


async def _follow_supervisor(host: LinuxHost, agent: Agent) -> None:
    while True:
        await host.listen(partial(reports.on_process, agent))
        log.warning("the task supervisor died, and the next one takes its tasks over")
        recovery.on_all_processes(agent, await host.connect(), host.supervisor.history)
