"""A master, from what its registry holds."""

from offerd.allocator import Allocator
from offerd.master.losses import give_up_on_awaited, mark_unreachable
from offerd.master.offers import OfferDesk
from offerd.master.pings import Pinger
from offerd.master.roles import recover_roles
from offerd.master.settings import Settings
from offerd.master.state import Master, Services
from offerd.wire.proto import mesos_pb2 as pb


def start(info: pb.MasterInfo, settings: Settings, services: Services) -> Master:
    master = Master(info, settings, services)
    master.allocator = Allocator(settings.allocator, master.clock, OfferDesk(master), services.draw)
    master.pinger = Pinger(
        settings, master.clock, master.mailer, lambda agent: mark_unreachable(master, agent, "health check timed out")
    )
    recover_roles(master)
    if master.awaited_agents:
        master.allocator.await_agents(len(master.awaited_agents))
        master.clock.call_later(settings.agent_reregister_timeout, master.spread, give_up_on_awaited(master))
    return master
