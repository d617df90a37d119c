"""The offers that wait to be read by the user's `async for offer in scheduler.offers()` loops."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Collection

from offerd.client.jobs.placement import MergedOffer, merge_offers
from offerd.model.resources.algebra import NOTHING
from offerd.wire.proto import mesos_pb2 as pb


class OfferInbox:
    """An agent's offers to one role are merged until they are read. Each goes to one reader."""

    def __init__(self) -> None:
        self.readers: Counter[str] = Counter()  # How many loops read each role's offers.
        self._unread: dict[str, OrderedDict[str, dict[str, pb.Offer]]] = {}  # By role, agent ID and offer ID.
        self._unread_by_id: dict[str, pb.Offer] = {}
        self._being_read: dict[str, MergedOffer] = {}  # By offer ID.
        self._changed = asyncio.Event()
        self._is_closed = False

    def put(self, offer: pb.Offer) -> None:
        agents = self._unread.setdefault(offer.allocation_info.role, OrderedDict())
        agents.setdefault(offer.agent_id.value, {})[offer.id.value] = self._unread_by_id[offer.id.value] = offer
        self._changed.set()

    async def next(self, roles: Collection[str]) -> MergedOffer | None:
        while not self._is_closed:
            for role in roles:
                if merged := self.pop(role):
                    self._being_read |= {offer.id.value: merged for offer in merged.offers}
                    return merged
            self._changed.clear()
            await self._changed.wait()
        return None

    def pop(self, role: str) -> MergedOffer | None:
        if not (agents := self._unread.get(role)):
            return None
        offers = agents.popitem(last=False)[1]
        for offer_id in offers:
            del self._unread_by_id[offer_id]
        return merge_offers(offers.values())[0]

    def remove(self, offer_id: str) -> None:
        """Forget an offer that has been answered or rescinded."""
        if merged := self._being_read.pop(offer_id, None):
            merged.free = NOTHING
        elif offer := self._unread_by_id.pop(offer_id, None):
            agents = self._unread[offer.allocation_info.role]
            del agents[offer.agent_id.value][offer_id]
            if not agents[offer.agent_id.value]:
                del agents[offer.agent_id.value]

    def clear(self) -> None:
        for offer_id in [*self._being_read, *self._unread_by_id]:
            self.remove(offer_id)

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()
