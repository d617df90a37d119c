"""A master, from what its registry holds."""

from functools import partial

from offerd.allocator import Allocator
from offerd.master.draining import finish_drain
from offerd.master.losses import give_up_on_awaited, on_silence, prune_registry
from offerd.master.maintenance import recover_windows
from offerd.master.offers import OfferDesk
from offerd.master.pings import Pinger
from offerd.master.roles import recover_roles
from offerd.master.settings import Settings
from offerd.master.state import Master, Services
from offerd.master.watchers import Watchers
from offerd.wire.proto import mesos_pb2 as pb


def start(info: pb.MasterInfo, settings: Settings, services: Services) -> Master:
    master = Master(info, settings, services)
    master.allocator = Allocator(settings.allocator, master.clock, OfferDesk(master), services.draw)
    master.pinger = Pinger(settings, master.clock, master.mailer, partial(on_silence, master))
    master.watchers = Watchers(settings.max_operator_event_stream_subscribers)
    master.on_agent_emptied = lambda agent: master.clock.call_soon(partial(finish_drain, master, agent))
    recover_roles(master)
    recover_windows(master)
    if admitted := len(master.awaited_agents):
        master.allocator.await_agents(admitted)
        master.clock.call_later(settings.agent_reregister_timeout, master.spread, give_up_on_awaited(master, admitted))
    master.clock.call_later(settings.registry_gc_interval, master.spread, prune_registry(master))
    return master
