"""Plain offers on their way to the framework's own code."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Collection

from offerd.client.jobs.placement import Lot, merge_offers
from offerd.model.resources.algebra import NOTHING
from offerd.wire.proto import mesos_pb2 as pb


class Tray:
    """An agent's offers are merged for as long as they lie here. Each goes to one reader."""

    def __init__(self) -> None:
        self.readers: Counter[str] = Counter()  # By role.
        self._unread: dict[str, OrderedDict[str, dict[str, pb.Offer]]] = {}  # By role, agent ID and offer ID.
        self._where: dict[str, pb.Offer] = {}  # The unread, by ID.
        self._being_read: dict[str, Lot] = {}  # By offer ID.
        self._changed = asyncio.Event()
        self._is_closed = False

    def put(self, offer: pb.Offer) -> None:
        agents = self._unread.setdefault(offer.allocation_info.role, OrderedDict())
        agents.setdefault(offer.agent_id.value, {})[offer.id.value] = self._where[offer.id.value] = offer
        self._changed.set()

    async def next(self, roles: Collection[str]) -> Lot | None:
        while not self._is_closed:
            for role in roles:
                if lot := self.pop(role):
                    self._being_read |= {offer.id.value: lot for offer in lot.offers}
                    return lot
            self._changed.clear()
            await self._changed.wait()
        return None

    def pop(self, role: str) -> Lot | None:
        if not (agents := self._unread.get(role)):
            return None
        offers = agents.popitem(last=False)[1]
        for offer_id in offers:
            del self._where[offer_id]
        return merge_offers(offers.values())[0]

    def remove(self, offer_id: str) -> None:
        """It has been answered, or rescinded."""
        if lot := self._being_read.pop(offer_id, None):
            lot.free = NOTHING
        elif offer := self._where.pop(offer_id, None):
            agents = self._unread[offer.allocation_info.role]
            del agents[offer.agent_id.value][offer_id]
            if not agents[offer.agent_id.value]:
                del agents[offer.agent_id.value]

    def clear(self) -> None:
        for offer_id in [*self._being_read, *self._where]:
            self.remove(offer_id)

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()
