"""The reservations and the volumes of one agent, with how much of each its tasks use."""

from collections import defaultdict

from offerd.model.identifiers import natural_key
from offerd.model.legacy_json import resources_json
from offerd.model.listings.records import Label, Reservation, Volume
from offerd.model.resources.algebra import Resources, to_float
from offerd.model.resources.kinds import Kind


def reservations_of(agent_id: str, hostname: str, total: Resources, used: Resources) -> list[Reservation]:
    """One entry for each role, kind, principal and set of labels."""
    parts = defaultdict(list)
    for kind, amount in total.items():
        if kind.reserved:
            principal = kind.message().reservations[-1].principal
            parts[kind.role, kind.dynamic, principal, _labels(kind)].append((kind, amount))
    return [
        Reservation(
            agent_id=agent_id,
            hostname=hostname,
            role=role,
            dynamic=dynamic,
            principal=principal,
            labels=list(labels),
            resources=_amounts(Resources.of(entries)),
            used=_amounts(Resources.of(entries) & used),
        )
        for (role, dynamic, principal, labels), entries in sorted(parts.items())
    ]


def volumes_of(agent_id: str, hostname: str, total: Resources, used: Resources) -> list[Volume]:
    return [
        Volume(
            agent_id=agent_id,
            hostname=hostname,
            role=kind.role,
            id=kind.volume_id,
            size=to_float(kind.unit),
            path=kind.message().disk.volume.container_path,
            shared=kind.shared,
            in_use=kind in used.scalars,
            labels=list(_labels(kind)),
        )
        for kind in sorted(total.scalars, key=lambda kind: (kind.role, natural_key(kind.volume_id or "")))
        if kind.volume_id is not None
    ]


def _labels(kind: Kind) -> tuple[Label, ...]:
    last = kind.message().reservations[-1:]
    return tuple(sorted(Label(it.key, it.value) for reservation in last for it in reservation.labels.labels))


def _amounts(resources: Resources) -> dict[str, float | str]:
    return {name: amount for name, amount in resources_json(resources).items() if amount}
