"""`offerd master`: the core, wired to a port and a registry."""

import gc
import random
import socket
import uuid
from collections.abc import Sequence
from functools import partial

from offerd import allocator
from offerd.daemons.access import Access
from offerd.daemons.common_routes import add_common_routes
from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.api.dashboard import add_dashboard
from offerd.daemons.master.api.endpoints import Endpoints
from offerd.daemons.master.api.identities import AgentIdentities
from offerd.daemons.master.api.jobs import add_jobs
from offerd.daemons.master.api.operator import OperatorApi
from offerd.daemons.master.api.rights import add_rights
from offerd.daemons.master.api.sandbox import SandboxApi
from offerd.daemons.master.api.scheduler import SchedulerApi
from offerd.daemons.master.api.sessions import SessionApi
from offerd.daemons.master.api.users import UsersApi
from offerd.daemons.master.api.vouching import Vouching
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.master.registry_locations import REGISTRY_FILE, WorkDir
from offerd.daemons.master.uploads.api import add_uploads
from offerd.daemons.master.uploads.copies import Copier
from offerd.daemons.master.v0.schedulers import Schedulers
from offerd.daemons.master.v0.senders import Senders
from offerd.daemons.shell import Shell, run_daemon
from offerd.master.agents.removal import on_link_closed
from offerd.master.dispatch import message_handlers
from offerd.master.settings import MasterSettings
from offerd.master.startup import start
from offerd.master.state.master import Master, MasterServices
from offerd.model import MESOS_VERSION
from offerd.model.access.evaluator import Evaluator
from offerd.model.access.rate_limits import Throttles
from offerd.net.auth.cram_md5 import Authenticator
from offerd.net.libprocess.link import MessageHandler
from offerd.net.libprocess.transport import MessageTransport
from offerd.net.server.router import POST
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb


def run(flags: MasterFlags) -> None:
    run_daemon(flags, partial(_serve, flags))


async def _serve(flags: MasterFlags) -> None:
    if not flags.zk:
        WorkDir(flags.work_dir).check_not_of_zookeeper()
    access = MasterAccess(flags)
    shell = Shell(flags, access, "master", None if flags.zk else REGISTRY_FILE)
    if flags.zk:
        from offerd.daemons.master.election import Candidate

        candidate = Candidate(shell, access.evaluator, _master_info(shell), partial(_start_core, shell, flags, access))
        await candidate.serve(flags.zk, flags.zk_session_timeout)
    else:
        _start_core(shell, flags, access, _master_info(shell))
        await shell.serve()


def _start_core(
    shell: Shell,
    flags: MasterFlags,
    access: MasterAccess,
    info: pb.MasterInfo,
    leader_node: str | None = None,
    standbys: Sequence[str] = (),
    copier: Copier | None = None,
) -> Master:
    services = MasterServices(
        shell.clock,
        shell.store,
        shell.transport,
        lambda: uuid.uuid4().bytes,
        random.random,
        shell.stop,
        partial(gc.collect, 0),
        identity_of=lambda pid: senders.identity_of(pid),
    )
    master = start(info, _settings(flags, shell.domain, access.evaluator), services)
    shell.count_records = partial(_count_records, master)
    throttles = Throttles(shell.clock, flags.rate_limits) if flags.rate_limits else None
    identities, vouching = AgentIdentities(master, shell, access.authority), Vouching(master, shell)
    timeout = flags.authentication_v0_timeout
    senders: Senders = _add_messages(master, shell.transport, access, timeout, throttles, identities, vouching)
    shell.router.add("/api/v1/scheduler", SchedulerApi(master, shell.turn, throttles).serve, POST)
    shell.router.add("/api/v1", OperatorApi(master, shell, access), POST)
    add_common_routes(shell)
    jobs = add_jobs(master, shell, flags, access, leader_node)
    add_uploads(master, shell, flags, access, jobs, copier)
    Endpoints(master, shell, access).add_routes(flags, jobs.metrics if jobs else lambda: iter(()))
    SandboxApi(master, shell, access, vouching).add_routes()
    identities.add_routes()
    vouching.add_routes()
    UsersApi(master, shell, access).add_routes()
    SessionApi(master, shell, access, flags.cluster, standbys).add_routes()
    add_rights(master, shell, access)
    add_dashboard(master, shell, flags, access)
    return master


def _count_records(master: Master) -> int:
    tasks = sum(len(framework.tasks) for framework in master.frameworks.values())
    return len(master.agents) + tasks + master.allocator.count_records()


def _master_info(shell: Shell) -> pb.MasterInfo:
    capability = pb.MasterInfo.Capability
    return pb.MasterInfo(
        id=str(uuid.uuid4()),
        ip=int.from_bytes(socket.inet_aton(shell.ip), "little"),
        port=shell.port,
        pid=shell.pid,
        hostname=shell.hostname,
        version=MESOS_VERSION,
        address=pb.Address(hostname=shell.hostname, ip=shell.ip, port=shell.port),
        domain=shell.domain,
        capabilities=[capability(type=capability.AGENT_UPDATE), capability(type=capability.AGENT_DRAINING)],
    )


def _settings(flags: MasterFlags, domain: pb.DomainInfo | None, evaluator: Evaluator) -> MasterSettings:
    return MasterSettings(
        allocator=allocator.AllocatorSettings(
            allocation_interval=flags.allocation_interval,
            offer_timeout=flags.offer_timeout,
            contested_offer_timeout=flags.contested_offer_timeout,
            set_aside_timeout=flags.set_aside_timeout,
            fair_share_half_life=flags.fair_share_half_life,
            min_allocatable=flags.min_allocatable_resources,
            excluded_names=frozenset(flags.fair_sharing_excluded_resource_names or ()),
            filter_gpu_resources=flags.filter_gpu_resources,
            region=domain.fault_domain.region.name if domain else None,
            role_sorter=flags.role_sorter,
            framework_sorter=flags.framework_sorter,
            policy=flags.allocator,
            regex_limits=allocator.RegexLimits(
                flags.offer_constraints_re2_max_mem, flags.offer_constraints_re2_max_program_size
            ),
            recovery_timeout=flags.allocator_recovery_timeout,
            recovery_factor=flags.allocator_agent_recovery_factor,
        ),
        weights=flags.weights or {},
        roles=flags.roles or None,
        evaluator=evaluator,
        agent_scheme="https" if flags.tls_cert_file else "http",
        root_submissions=flags.root_submissions,
        require_agent_domain=flags.require_agent_domain,
        agent_ping_timeout=flags.agent_ping_timeout,
        max_agent_ping_timeouts=flags.max_agent_ping_timeouts,
        agent_reregister_timeout=flags.agent_reregister_timeout,
        seconds_between_removals=flags.agent_removal_rate_limit or 0,
        recovery_agent_removal_limit=flags.recovery_agent_removal_limit,
        registry_gc_interval=flags.registry_gc_interval,
        registry_max_agent_age=flags.registry_max_agent_age,
        registry_max_agent_count=flags.registry_max_agent_count,
        max_operator_event_stream_subscribers=flags.max_operator_event_stream_subscribers,
        publish_per_framework_metrics=flags.publish_per_framework_metrics,
        max_completed_frameworks=flags.max_completed_frameworks,
        max_completed_tasks_per_framework=flags.max_completed_tasks_per_framework,
        max_unreachable_tasks_per_framework=flags.max_unreachable_tasks_per_framework,
    )


def _add_messages(
    master: Master,
    transport: MessageTransport,
    access: Access,
    timeout: float,
    throttles: Throttles | None,
    identities: AgentIdentities,
    vouching: Vouching,
) -> Senders:
    """Handle the libprocess messages of agents and v0 schedulers, and check the sender of each."""
    handlers = message_handlers(master)
    for kind in (internal.RegisterSlaveMessage, internal.ReregisterSlaveMessage):
        name = kind.DESCRIPTOR.full_name
        handlers[name] = transport.once_linked(vouching.before_registration(handlers[name]))
    authenticator = Authenticator(
        transport,
        master.clock,
        access.evaluator,
        timeout,
        check_claim=lambda pid, claim, request: senders.check_claim(pid, claim, request),
        on_change=lambda pid: senders.release(pid),
        identities=identities,
    )
    schedulers = Schedulers(master, transport, authenticator, throttles)
    name = internal.AuthenticateMessage.DESCRIPTOR.full_name
    handlers[name] = partial(_count_authentication, master, transport.handlers[name])
    transport.handle(handlers | schedulers.handlers())
    transport.handle_exits(partial(on_link_closed, master))
    senders: Senders = Senders(access, transport, authenticator, schedulers)
    transport.authorize(senders.authorizers(), unhandled=senders.from_agent)
    master.user_watchers.append(senders.on_login_changed)
    return senders


def _count_authentication(master: Master, authenticate: MessageHandler, sender: str, body: bytes) -> None:
    master.metrics.counts["messages_authenticate"] += 1
    authenticate(sender, body)
