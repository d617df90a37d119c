"""Seeded random trees, quotas, agents and churn. A failure names its seed."""

import pytest

from allocator.rig import launching, request, res
from offerd.allocator import Quota
from offerd.model.roles import is_within, lineage, parent_of
from offerd.wire.steps import finish

SEEDS = range(12)
NAMES = ("cpus", "mem")


def random_leaves(random, prefix="", depth=3):
    leaves = []
    for letter in "abc"[: random.randint(2, 3)]:
        inner = depth > 1 and random.random() < 0.4
        leaves += random_leaves(random, f"{prefix}{letter}/", depth - 1) if inner else [prefix + letter]
    return leaves


def roles_above(leaves):
    return sorted({role for leaf in leaves for role in lineage(leaf)})


def random_quotas(random, roles, capacity):
    """Sound ones: children are guaranteed no more than their parent, and limits are no lower than guarantees."""
    quotas, spare = {}, {None: capacity}
    for role in roles:
        parent = parent_of(role)
        guarantee = random.randint(0, spare[parent] * 2 // 3) if random.random() < 0.7 else 0
        spare[parent], spare[role] = spare[parent] - guarantee, guarantee
        limits = {"cpus": (guarantee + random.randint(0, capacity // 3)) * 1000} if random.random() < 0.4 else {}
        quotas[role] = Quota({"cpus": guarantee * 1000} if guarantee else {}, limits)
    return quotas


def churn(rig, schedulers, count, pause=0.3):
    for _ in range(count):
        if tasks := [task for scheduler in schedulers for task in scheduler.tasks]:
            rig.end(rig.random.choice(tasks))
        rig.advance(pause)


def held(schedulers, role, name):
    tasks = [task for it in schedulers if is_within(it.roles[0], role) for task in it.tasks]
    return sum(task.resources.quantities.get(name, 0) for task in tasks) / 1000


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("largest", "tasks_short"), [(1, 1), (3, 3)], ids=["one size", "mixed sizes"])
def test_every_node_gets_its_share(new_rig, seed, largest, tasks_short):
    """Small tasks fill the gaps that large ones leave, so with mixed sizes a node can stay a few tasks short."""
    rig = new_rig(seed=seed)
    random, total = rig.random, 120
    roles = roles_above(leaves := random_leaves(random))
    weights = {role: random.randint(1, 3) for role in roles}
    rig.allocator.set_weights(weights)
    schedulers = []
    for leaf in leaves:
        names = random.choice([NAMES, NAMES[:1], NAMES[1:]])
        task = ";".join(f"{name}:{random.randint(1, largest)}" for name in names)
        schedulers.append(rig.subscribe(leaf, minimum=[], then=launching(task, refuse=1)))
    rig.agent(f"cpus:{total};mem:{total}")
    churn(rig, schedulers, 300)

    owed = {None: 1}
    for role in roles:
        siblings = sum(weights[other] for other in roles if parent_of(other) == parent_of(role))
        owed[role] = owed[parent_of(role)] * weights[role] / siblings
        assert max(held(schedulers, role, name) for name in NAMES) >= owed[role] * total - largest * tasks_short, role


@pytest.mark.parametrize("seed", SEEDS)
def test_guarantees_are_met_within_one_task_and_limits_hold_on_every_ancestor(new_rig, seed):
    rig = new_rig(seed=seed)
    random = rig.random
    leaves = random_leaves(random)
    capacity = sum(rig.agent(f"cpus:{random.randint(4, 16)}").total.quantities["cpus"] // 1000 for _ in range(8))
    quotas = random_quotas(random, roles_above(leaves), capacity)
    finish(rig.allocator.check_quotas_in_steps(quotas, force=False))
    rig.allocator.set_quotas(quotas)
    schedulers = []
    for leaf in random.sample(leaves, len(leaves)):  # Early ones take all that they may before later ones come.
        schedulers.append(rig.subscribe(leaf, then=launching("cpus:1", per_offer=random.choice([1, 99]), refuse=1)))
    churn(rig, schedulers, 100)
    rig.advance(10)

    def can_use(role):
        children = [it for it in quotas if parent_of(it) == role]
        return min(sum(map(can_use, children)) if children else capacity, quotas[role].limits.get("cpus", 1e9) / 1000)

    for role, quota in quotas.items():
        cpus = held(schedulers, role, "cpus")
        assert min(quota.guarantees.get("cpus", 0) / 1000, can_use(role)) - 1 <= cpus <= can_use(role), role


@pytest.mark.parametrize("seed", SEEDS)
def test_a_request_wins_no_more_than_offers_would(new_rig, seed):
    def run(by_request):
        rig = new_rig(seed=seed)
        random = rig.random
        rig.allocator.set_weights({role: random.randint(1, 3) for role in "abc"})
        task = f"cpus:{random.randint(1, 2)}"
        others = [rig.subscribe(role, then=launching(task, per_offer=99, refuse=1)) for role in "bc"]
        subject = rig.subscribe("a", suppressed=by_request, then=launching(task, per_offer=99, refuse=1))
        if by_request:
            subject.request(*[request(task, count=10_000)] * 3)
        for _ in range(12):
            rig.agent(f"cpus:{random.choice([2, 4, 6])}")
        churn(rig, [subject, *others], 150)
        return len(subject.tasks)

    assert abs(run(by_request=True) - run(by_request=False)) <= 1


@pytest.mark.parametrize("seed", SEEDS)
def test_gangs_never_deadlock(new_rig, seed):
    rig = new_rig(seed=seed)
    random = rig.random
    for number in range(6):
        rig.agent("cpus:4", f"rack:r{number % 2}")
    small = rig.subscribe("small", then=launching("cpus:1", refuse=1))
    gangs = []
    for number in range(random.randint(2, 5)):
        shape = random.choice([{"distinct": "hostname"}, {"same": "rack"}, {}])
        count = random.randint(2, 3 if "same" in shape else 6)
        launch_all = lambda scheduler, offer: scheduler.launch(offer.resources, offers=[offer])  # noqa: E731
        gangs.append(rig.subscribe(f"gang{number}", suppressed=True, then=launch_all))
        gangs[-1].request(request(res(f"cpus:{random.randint(2, 4)}"), count=count, together=True, **shape))
    for _ in range(60):
        churn(rig, [small, *gangs], 5)
        rig.allocator.check_invariants()
    assert [len(gang.events) for gang in gangs] == [1] * len(gangs)
