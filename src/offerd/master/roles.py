"""Operator calls for weights, quota and maximum run times. Each change is checked, stored, and given to the allocator.

The caller runs one change at a time, and answers once it is durable.
"""

from collections.abc import Iterable, Mapping

import structlog

from offerd.allocator import Quota, read_quantities
from offerd.master.state.master import Master
from offerd.master.validation.frameworks import check_role
from offerd.model.errors import ConflictError, InvalidError
from offerd.model.parsers import NANOSECONDS
from offerd.model.resources.algebra import to_float
from offerd.model.resources.decoding import entry_of
from offerd.model.resources.kinds import plain_kind
from offerd.model.resources.text_forms import validate_weight
from offerd.model.roles import DEFAULT_ROLE, require_few_roles
from offerd.model.units import LONGEST_SECONDS
from offerd.wire.framing import fields
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.quota_pb2 import QuotaConfig, QuotaInfo, QuotaRequest, QuotaStatus
from offerd.wire.steps import Job, Steps, finish, map_in_steps

log = structlog.get_logger()


def recover_roles(master: Master) -> None:
    """Give the allocator the stored weights and quotas. As in Mesos, --weights counts only while none are stored."""
    stored = {info.role: info.weight for info in master.registry.weights.values()}
    flagged = master.settings.weights
    if stored and flagged and stored != flagged:
        log.warning("ignoring --weights, since the registry has weights; change those through the API")
    finish(_set_weights(master, stored or flagged))
    configs = list(master.registry.quotas.values())
    master.allocator.set_quotas({config.role: quota for config in configs if (quota := finish(_quota_of(config)))})
    master.allocator.set_max_run_times({config.role: _max_run_time_of(config) for config in configs})


def update_weights(master: Master, infos: Iterable[pb.WeightInfo]) -> Job:
    weights = dict((yield from map_in_steps(lambda info: (info.role.strip(), info.weight), infos)))
    require_few_roles(weights)
    for role, weight in weights.items():
        check_role(role, master.settings)
        validate_weight(role, weight)
        yield None
    yield from _set_weights(master, weights)


def _set_weights(master: Master, weights: Mapping[str, float]) -> Steps[None]:
    records = yield from map_in_steps(
        lambda it: pb.WeightInfo(role=it, weight=weights[it]).SerializeToString(), weights
    )
    for role, record in zip(weights, records, strict=True):
        master.registry.weights.put_encoded(role.encode(), record)
    master.allocator.set_weights(weights)


def update_quota(master: Master, configs: Iterable[QuotaConfig], force: bool) -> Job:
    """Apply all the configs or none. A config with no guarantees and no limits removes the role's quota.

    One that leaves out `max_run_time` keeps it, since Mesos's tools do not know that field.
    """
    quotas: dict[str, Quota] = {}
    run_times: dict[str, float | None] = {}
    for config in configs:
        if config.HasField("max_run_time"):
            check_role(config.role, master.settings)
            run_times[config.role] = _max_run_time_of(config)
        if config.guarantees or config.limits or config.role not in run_times:
            _check_quota_role(master, config.role)
        if config.role in quotas:
            raise InvalidError(f"Role '{config.role}' is listed twice")
        quotas[config.role] = yield from _quota_of(config)
        yield None
    require_few_roles(quotas)
    yield from master.allocator.check_quotas_in_steps(quotas, force)
    yield from _set_quotas(master, quotas, run_times)


def _set_quotas(master: Master, quotas: Mapping[str, Quota], run_times: Mapping[str, float | None]) -> Job:
    records = {}
    for role, quota in quotas.items():
        config = QuotaConfig(role=role)
        if seconds := run_times.get(role, master.allocator.max_run_times.get(role)):
            config.max_run_time.nanoseconds = round(seconds * NANOSECONDS)
        for scalars, quantities in ((config.guarantees, quota.guarantees), (config.limits, quota.limits)):
            for name, amount in quantities.items():
                scalars[name].value = to_float(amount)
                yield None
        records[role.encode()] = config.SerializeToString(deterministic=True) if quota or seconds else None
        yield None
    for key, record in records.items():  # One step, so that all the quotas go into one commit.
        if record:
            master.registry.quotas.put_encoded(key, record)
        else:
            master.registry.quotas.discard(key)
    master.allocator.set_max_run_times(run_times)
    yield from master.allocator.set_quotas_in_steps(quotas)


def set_quota(master: Master, request: QuotaRequest) -> Job:
    """The deprecated SET_QUOTA. Its guarantee is also the limit, even if the role already uses more."""
    _check_quota_role(master, role := request.role)
    if role in master.allocator.quotas:
        raise InvalidError(f"Cannot set quota for role '{role}' which already has quota; use UPDATE_QUOTA")
    entries = yield from map_in_steps(entry_of, request.guarantee)
    plain = yield from map_in_steps(lambda it: it.kind is plain_kind(it.kind.name), entries)
    amounts = {kind.name: amount for kind, amount, _ in entries if isinstance(amount, int)}
    if not entries or len(amounts) < len(entries) or not all(plain):
        raise InvalidError("'guarantee' must list unreserved scalar resources, at least one and each name once")
    guarantees = {name: amount for name, amount in amounts.items() if amount}
    yield from master.allocator.check_quotas_in_steps({role: Quota(guarantees)}, force=True)
    try:
        yield from master.allocator.check_quotas_in_steps({role: Quota(guarantees)}, request.force)
    except InvalidError as error:  # The forced check passed, so the cluster is too small.
        raise ConflictError(str(error)) from None
    yield from _set_quotas(master, {role: Quota(guarantees, amounts)}, {})


def remove_quota(master: Master, role: str) -> Job:
    if role not in master.allocator.quotas:
        raise InvalidError(f"Failed to remove quota: Role '{role}' has no quota set")
    yield from update_quota(master, [QuotaConfig(role=role)], force=False)


def weight_infos(master: Master) -> Steps[list[bytes]]:
    weights = master.registry.weights
    return (yield from map_in_steps(lambda key: weights[key].SerializeToString(), list(weights)))


def quota_status(master: Master) -> Steps[bytes]:
    """Encode a `QuotaStatus`. A quota that changes between the steps shows either its old or its new value."""
    quotas, infos, configs = master.registry.quotas, [], []
    for key in list(quotas):
        if config := quotas.get(key):
            info = QuotaInfo(role=config.role)
            for name in config.guarantees:
                info.guarantee.add(name=name, type=pb.Value.SCALAR, scalar=config.guarantees[name])
                yield None
            if config.guarantees or config.limits:
                infos.append(info.SerializeToString())
            configs.append(config.SerializeToString())
        yield None
    return fields(QuotaStatus.INFOS_FIELD_NUMBER, infos) + fields(QuotaStatus.CONFIGS_FIELD_NUMBER, configs)


def _check_quota_role(master: Master, role: str) -> None:
    check_role(role, master.settings)
    if role == DEFAULT_ROLE:
        raise InvalidError("Setting quota for the default '*' role is not supported")


def _max_run_time_of(config: QuotaConfig) -> float | None:
    if not 0 <= (seconds := config.max_run_time.nanoseconds / NANOSECONDS) <= LONGEST_SECONDS:
        raise InvalidError(
            f"The 'max_run_time' of role '{config.role}' is {seconds:g} s. Give up to 100 years, or zero for no maximum"
        )
    return seconds or None


def _quota_of(config: QuotaConfig) -> Steps[Quota]:
    if "" in config.guarantees or "" in config.limits:
        raise InvalidError(f"The quota of role '{config.role}' has a resource without a name")
    guarantees, limits = (yield from read_quantities(config.guarantees)), (yield from read_quantities(config.limits))
    return Quota({name: amount for name, amount in guarantees.items() if amount}, limits)
