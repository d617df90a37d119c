"""Weights and quota: checked, stored, and given to the allocator. The caller answers once they are durable."""

from collections.abc import Iterable, Mapping

import structlog

from offerd.allocator import Quota
from offerd.master.state import Master
from offerd.master.validation.frameworks import check_role
from offerd.model.errors import ConflictError, InvalidError
from offerd.model.kinds import plain_kind
from offerd.model.resource_decoding import entry_of, from_messages
from offerd.model.resources import Quantities
from offerd.model.roles import DEFAULT_ROLE, require_few_roles
from offerd.model.scalars import to_float, to_thousandths
from offerd.model.text_forms import validate_weight
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.quota_pb2 import QuotaConfig, QuotaInfo, QuotaRequest, QuotaStatus

log = structlog.get_logger()


def recover_roles(master: Master) -> None:
    """As in Mesos, --weights only counts while the registry has none."""
    stored = {info.role: info.weight for info in master.registry.weights.values()}
    flagged = master.settings.weights
    if stored and flagged and stored != flagged:
        log.warning("ignoring --weights, since the registry has weights; change those through the API")
    _set_weights(master, stored or flagged)
    master.allocator.set_quotas({config.role: _quota_of(config) for config in master.registry.quotas.values()})


def update_weights(master: Master, infos: Iterable[pb.WeightInfo]) -> None:
    weights = {info.role.strip(): info.weight for info in infos}
    require_few_roles(weights)
    for role, weight in weights.items():
        check_role(role, master.settings)
        validate_weight(role, weight)
    _set_weights(master, weights)


def _set_weights(master: Master, weights: Mapping[str, float]) -> None:
    for role, weight in weights.items():
        master.registry.weights.put(role.encode(), pb.WeightInfo(role=role, weight=weight))
    master.allocator.set_weights(weights)


def update_quota(master: Master, configs: Iterable[QuotaConfig], force: bool) -> None:
    """All or nothing. A config with no guarantees and no limits removes the role's quota."""
    quotas: dict[str, Quota] = {}
    for config in configs:
        _check_quota_role(master, config.role)
        if config.role in quotas:
            raise InvalidError(f"Role '{config.role}' is listed twice")
        quotas[config.role] = _quota_of(config)
    require_few_roles(quotas)
    master.allocator.check_quotas(quotas, force)
    for role, quota in quotas.items():
        if quota.guarantees or quota.limits:
            config = QuotaConfig(role=role, guarantees=_scalars(quota.guarantees), limits=_scalars(quota.limits))
            master.registry.quotas.put(role.encode(), config)
        else:
            master.registry.quotas.discard(role.encode())
    master.allocator.set_quotas(quotas)


def set_quota(master: Master, request: QuotaRequest) -> None:
    """The older call. Its guarantee is the limit too, which may be below what the role already uses."""
    _check_quota_role(master, request.role)
    if request.role.encode() in master.registry.quotas:
        raise InvalidError(f"Cannot set quota for role '{request.role}' which already has quota; use UPDATE_QUOTA")
    kinds = [entry_of(resource).kind for resource in request.guarantee]
    if not kinds or len(set(kinds)) < len(kinds) or any(kind is not plain_kind(kind.name) for kind in kinds):
        raise InvalidError("'guarantee' must list unreserved scalar resources, at least one and each name once")
    quantities = from_messages(request.guarantee).quantities
    amounts = _scalars({kind.name: quantities.get(kind.name, 0) for kind in kinds})
    guarantee = {request.role: _quota_of(QuotaConfig(role=request.role, guarantees=amounts))}
    master.allocator.check_quotas(guarantee, force=True)
    try:
        master.allocator.check_quotas(guarantee, request.force)
    except InvalidError as error:  # Only the cluster's capacity is left to be in the way.
        raise ConflictError(str(error)) from None
    update_quota(master, [QuotaConfig(role=request.role, guarantees=amounts, limits=amounts)], force=True)


def remove_quota(master: Master, role: str) -> None:
    if role.encode() not in master.registry.quotas:
        raise InvalidError(f"Failed to remove quota: Role '{role}' has no quota set")
    update_quota(master, [QuotaConfig(role=role)], force=False)


def quota_status(master: Master) -> QuotaStatus:
    configs = list(master.registry.quotas.values())
    infos = [
        QuotaInfo(
            role=config.role,
            guarantee=[
                pb.Resource(name=name, type=pb.Value.SCALAR, scalar=it) for name, it in config.guarantees.items()
            ],
        )
        for config in configs
    ]
    return QuotaStatus(infos=infos, configs=configs)


def _check_quota_role(master: Master, role: str) -> None:
    check_role(role, master.settings)
    if role == DEFAULT_ROLE:
        raise InvalidError("Setting quota for the default '*' role is not supported")


def _quota_of(config: QuotaConfig) -> Quota:
    if "" in config.guarantees or "" in config.limits:
        raise InvalidError(f"The quota of role '{config.role}' has a resource without a name")
    guarantees = {name: to_thousandths(scalar.value) for name, scalar in config.guarantees.items()}
    limits = {name: to_thousandths(scalar.value) for name, scalar in config.limits.items()}
    return Quota({name: amount for name, amount in guarantees.items() if amount}, limits)


def _scalars(quantities: Quantities) -> Mapping[str, pb.Value.Scalar]:
    return {name: pb.Value.Scalar(value=to_float(amount)) for name, amount in quantities.items()}
