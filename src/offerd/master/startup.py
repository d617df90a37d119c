"""Starts a master from what its registry holds."""

from offerd.master.agents.draining import continue_drain
from offerd.master.agents.maintenance import recover_windows
from offerd.master.agents.removal import give_up_on_recovered, on_silence, prune_registry
from offerd.master.frameworks.owners import prune_owners
from offerd.master.offers.sending import AllocatorListener
from offerd.master.roles import recover_roles
from offerd.master.settings import MasterSettings
from offerd.master.state.master import Master, MasterCallbacks, MasterServices
from offerd.wire.proto import mesos_pb2 as pb


def start(info: pb.MasterInfo, settings: MasterSettings, services: MasterServices) -> Master:
    master = Master(info, settings, services, MasterCallbacks(AllocatorListener, on_silence, continue_drain))
    master.evaluator.load(master.registry.logins.load())
    if master.registry.framework_owners:
        master.clock.call_later(settings.agent_reregister_timeout, master.backlog.begin, prune_owners(master))
    recover_roles(master)
    recover_windows(master)
    if recovered := len(master.agents.recovered):
        master.allocator.await_agents(recovered)
        steps = give_up_on_recovered(master, recovered)
        master.clock.call_later(settings.agent_reregister_timeout, master.backlog.begin, steps)
    master.clock.call_later(settings.registry_gc_interval, master.backlog.begin, prune_registry(master))
    return master
