"""A master, from what its registry holds."""

from functools import partial

from offerd.allocator import Allocator
from offerd.master.agents.draining import finish_drain
from offerd.master.agents.maintenance import recover_windows
from offerd.master.agents.pings import Pinger
from offerd.master.agents.removal import give_up_on_awaited, on_silence, prune_registry
from offerd.master.offers.sending import AllocatorListener
from offerd.master.roles import recover_roles
from offerd.master.settings import MasterSettings
from offerd.master.state.master import Master, MasterServices
from offerd.master.state.subscribers import Subscribers
from offerd.wire.proto import mesos_pb2 as pb


def start(info: pb.MasterInfo, settings: MasterSettings, services: MasterServices) -> Master:
    master = Master(info, settings, services)
    master.allocator = Allocator(settings.allocator, master.clock, AllocatorListener(master), services.draw)
    master.pinger = Pinger(settings, master.clock, master.mailer, partial(on_silence, master))
    master.watchers = Subscribers(settings.max_operator_event_stream_subscribers)
    master.on_agent_emptied = lambda agent: master.clock.call_soon(partial(finish_drain, master, agent))
    recover_roles(master)
    recover_windows(master)
    if admitted := len(master.awaited_agents):
        master.allocator.await_agents(admitted)
        master.clock.call_later(settings.agent_reregister_timeout, master.spread, give_up_on_awaited(master, admitted))
    master.clock.call_later(settings.registry_gc_interval, master.spread, prune_registry(master))
    return master
