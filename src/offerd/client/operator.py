"""The master's operator API."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from offerd.client.http import Http
from offerd.client.leader import Leader
from offerd.client.placement import Agent, Lot
from offerd.model.errors import InvalidError, UnavailableError, UnsupportedError
from offerd.model.resource_decoding import from_messages
from offerd.model.services import address_of
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Call, Response
from offerd.wire.proto.quota_pb2 import QuotaConfig

GREETING_SECONDS = 10


@dataclass(frozen=True)
class Quota:
    """Quantities by resource name. With neither guarantees nor limits, a role has no quota."""

    guarantees: Mapping[str, float] = field(default_factory=dict)
    limits: Mapping[str, float] = field(default_factory=dict)


class Operator:
    """Use it inside `async with`. `call` reaches what has no method of its own."""

    def __init__(self, master: str) -> None:
        self.leader = Leader(master)
        self.login = self.leader.login

    async def __aenter__(self) -> Self:
        await self.leader.__aenter__()
        self._http = Http("master", self.login)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()
        await self.leader.__aexit__()

    async def call(self, call: Call) -> Response:
        self._url = await self.leader.url()
        return Response.FromString(await self._http.fetch(self._url / "api/v1", call.SerializeToString()))

    async def get(self, path: str, **query: str) -> dict[str, Any]:
        """The JSON of an endpoint such as `/master/state`."""
        self._url = await self.leader.url()
        body = await self._http.fetch(self._url.with_path(path).with_query(query), None, {})
        try:
            return dict(json.loads(body))
        except (ValueError, TypeError):
            raise InvalidError(f"{self._url.authority} is not a master: {path} did not answer in JSON.") from None

    async def is_offerd(self) -> bool:
        """This is the first call of most commands, and any master answers it at once, however busy."""
        try:
            return "offerd_version" in await asyncio.wait_for(self.get("/version"), GREETING_SECONDS)
        except TimeoutError:
            raise UnavailableError(f"Cannot reach the master at {self._url.authority}: it does not answer.") from None

    async def why(self, name: str) -> dict[str, Any]:
        """What stands between a framework or role, given by name or ID, and an offer."""
        if not await self.is_offerd():
            raise UnsupportedError(f"The master at {self._url.authority} is Apache Mesos, which cannot say why.")
        return await self.get("/offerd/why", name=name)

    async def agents(self) -> list[Lot]:
        """The active agents, each with its total resources."""
        response = await self.call(Call(type=Call.GET_AGENTS))
        url_of = partial(_url_of, self._url.scheme)
        return [
            Lot(Agent.of(it.agent_info.id.value, it.agent_info, url_of(it.pid)), from_messages(it.total_resources))
            for it in response.get_agents.agents
            if it.active
        ]

    async def agent_url(self, agent_id: str) -> str | None:
        listed = (await self.get("/master/slaves", slave_id=agent_id))["slaves"]
        return next((f"{self._url.scheme}://{address_of(agent['pid'])}" for agent in listed), None)

    async def weights(self) -> dict[str, float]:
        response = await self.call(Call(type=Call.GET_WEIGHTS))
        return {info.role: info.weight for info in response.get_weights.weight_infos}

    async def set_weights(self, weights: Mapping[str, float]) -> None:
        infos = [pb.WeightInfo(role=role, weight=weight) for role, weight in weights.items()]
        await self.call(Call(type=Call.UPDATE_WEIGHTS, update_weights=Call.UpdateWeights(weight_infos=infos)))

    async def quotas(self) -> dict[str, Quota]:
        response = await self.call(Call(type=Call.GET_QUOTA))
        return {
            it.role: Quota(_numbers(it.guarantees), _numbers(it.limits)) for it in response.get_quota.status.configs
        }

    async def set_quotas(self, quotas: Mapping[str, Quota], *, force: bool = False) -> None:
        """Replace the quota of these roles, all or nothing. `force` skips the checks against capacity and use."""
        configs = [
            QuotaConfig(role=role, guarantees=_scalars(quota.guarantees), limits=_scalars(quota.limits))
            for role, quota in quotas.items()
        ]
        await self.call(Call(type=Call.UPDATE_QUOTA, update_quota=Call.UpdateQuota(force=force, quota_configs=configs)))


def _url_of(scheme: str, pid: str) -> pb.URL:
    ip, _, port = pid.rpartition("@")[2].rpartition(":")
    return pb.URL(scheme=scheme, address=pb.Address(ip=ip, port=int(port or 0)))


def _numbers(scalars: Mapping[str, pb.Value.Scalar]) -> dict[str, float]:
    return {name: scalars[name].value for name in sorted(scalars)}


def _scalars(numbers: Mapping[str, float]) -> dict[str, pb.Value.Scalar]:
    return {name: pb.Value.Scalar(value=value) for name, value in numbers.items()}
