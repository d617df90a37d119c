"""Every call of the allocator in seeded random order, with recounts along the way."""

from contextlib import suppress

import pytest

from allocator.rig import constraint, offer_constraints, request, res, reserve, revocable, selector
from allocator.test_properties import random_leaves, random_quotas, roles_above
from offerd.allocator import lending
from offerd.allocator.changes import frameworks
from offerd.allocator.holds import granting
from offerd.allocator.requests import matching
from offerd.allocator.stages import cut, drf, leads
from offerd.allocator.state import ledger, records
from offerd.model.errors import ConflictError, InvalidError
from offerd.model.resources.algebra import Resources
from offerd.model.resources.operations import Conversion
from offerd.model.resources.text_forms import parse_attributes
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import finish

CAPABILITIES = ["REVOCABLE_RESOURCES", "GPU_RESOURCES", "RESERVATION_REFINEMENT"]


class Chaos:
    def __init__(self, rig, is_sliced=False, has_lines=False):
        self.is_sliced, self.has_lines = is_sliced, has_lines
        self.rig, self.random, self.allocator = rig, rig.random, rig.allocator
        self.roles = roles_above(random_leaves(self.random))

    def step(self):
        weights = {"answer": 30, "end_task": 12, "wait": 8, "ask": 6, "change_demand": 6, "add_framework": 3}
        weights |= {"add_agent": 2, "change_agent": 3, "change_framework": 3, "set_rules": 1}
        if self.has_lines:
            weights |= {"ask_simply": 12, "set_rules": 0}
        if self.rig.agents and self.rig.schedulers:
            [name] = self.random.choices(list(weights), list(weights.values()))
            getattr(self, name)()
        else:
            self.add_agent(), self.add_framework()
        if self.random.random() < 0.7:
            self.rig.settle()

    def total(self):
        extras = ["gpus:1", f"cpus({self.random.choice(self.roles)}):2", "disk:100", "ports:[1-9]"]
        chosen = self.random.sample(extras, self.random.randint(0, 2))
        return res(";".join([f"cpus:{self.random.randint(2, 8)};mem:4096", *chosen]))

    def add_agent(self):
        self.rig.agent(self.total(), f"rack:r{self.random.randrange(3)}", settle=False)

    def change_agent(self):
        agent, dice = self.random.choice(self.rig.agents), self.random.random()
        if dice < 0.2:
            self.rig.agents.remove(agent)
            self.allocator.remove_agent(agent)
        elif dice < 0.5:
            (self.allocator.deactivate_agent if agent.active else self.allocator.activate_agent)(agent)
        elif dice < 0.6:
            self.allocator.update_agent(agent, info=pb.AgentInfo(hostname="h", attributes=parse_attributes("row:1")))
        elif dice < 0.7:
            self.allocator.update_agent(agent, total=agent.total + self.random.choice([res, revocable])("mem:64"))
        else:
            conversion = reserve("cpus:1", self.random.choice(self.roles))
            with suppress(ConflictError):
                self.allocator.convert(agent, conversion if dice < 0.9 else Conversion(*reversed(conversion)))

    def add_framework(self):
        roles = self.random.sample(self.roles, self.random.randint(1, 2))
        picky = offer_constraints(roles[0], [constraint("rack", "text_not_equals", value="r0")])
        self.rig.subscribe(
            *roles,
            able=self.random.sample(CAPABILITIES, self.random.randint(0, 3)),
            suppressed=self.random.random() < 0.3,
            constraints=picky if self.random.random() < 0.2 else None,
            minimum=[{"cpus": self.random.randint(1, 4)}] if self.random.random() < 0.2 else None,
        )

    def change_framework(self):
        scheduler, dice = self.random.choice(self.rig.schedulers), self.random.random()
        if dice < 0.5:
            self.rig.schedulers.remove(scheduler)
            scheduler.call("remove_framework")
        elif dice < 0.75:
            scheduler.call("deactivate_framework" if scheduler.framework.active else "activate_framework")
        else:
            scheduler.update(*self.random.sample(self.roles, self.random.randint(1, 2)))

    def change_demand(self):
        getattr(self.allocator, self.random.choice(["suppress", "revive"]))(
            self.random.choice(self.rig.schedulers).framework
        )

    def ask(self):
        scheduler, random = self.random.choice(self.rig.schedulers), self.random
        shapes = [{}, {}, {"distinct": "rack"}, {"same": "rack"}, {"constraints": [constraint("rack", value="r1")]}]
        terms = [{}, {}, {"seconds": 30}, {"priority": 1}, {"priority": -1}, {"preemptible": True}]
        terms.append({"spread": selector("hostname")})
        wishes = [
            request(
                random.choice(["cpus:1", "cpus:2;mem:512", "cpus:5", "cpus:1;ports:2"]),
                role=random.choice(scheduler.roles),
                count=random.randint(1, 4),
                together=random.random() < 0.5,
                **random.choice(shapes),
                **random.choice(terms),
                name=f"wish{number}",
                includes_offered=True,
            )
            for number in range(random.randint(0, 2))
        ]
        self.allocator.request(scheduler.framework, wishes)
        if random.random() < 0.3:  # Again, with the first answers still on offer.
            self.rig.settle()
            for wish in wishes:
                wish.count = max(wish.count + random.randint(-1, 1), 1)
            self.allocator.request(scheduler.framework, wishes)

    def ask_simply(self):
        scheduler, random = self.random.choice(self.rig.schedulers), self.random
        sizes = random.sample(["cpus:1", "cpus:2", "cpus:3"], 2)
        wishes = [request(it, role=scheduler.roles[0], count=random.randint(1, 3)) for it in sizes]
        self.allocator.request(scheduler.framework, wishes)

    def answer(self):
        if not (offers := [offer for agent in self.rig.agents for offer in agent.offers]):
            return
        offer, dice, refuse = self.random.choice(offers), self.random.random(), self.random.choice([0, 0, 3, 500])
        if dice < 0.35:
            self.allocator.decline(offer, refuse)
        elif dice < 0.4:
            self.random.choice([self.allocator.rescind, self.allocator.discard])(offer)
        else:
            acceptance = self.allocator.accept([it for it in offer.agent.offers if it.client is offer.client])
            if dice < 0.45:
                with suppress(ConflictError):
                    acceptance.convert(reserve("cpus:1", offer.role))
            for _ in range(self.random.randint(0, 3)):
                task = Resources.of((kind, min(it, 1000)) for kind, it in acceptance.remaining.scalars.items())
                is_whole = self.has_lines and offer.request  # Only a task of a slot's size leaves it its place.
                acceptance.take(acceptance.remaining if is_whole else task, None)
                if self.is_sliced and not self.interrupt(acceptance):
                    return
            acceptance.finish(refuse)

    def interrupt(self, acceptance):
        self.allocator.pause(acceptance)
        self.step()
        self.allocator.check_invariants()
        return self.allocator.resume(acceptance)

    def end_task(self):
        tasks = [task for task in self.rig.preempted if task.open]
        if tasks := tasks or [task for agent in self.rig.agents for task in agent.allocations]:
            self.allocator.release(self.random.choice(tasks))

    def wait(self):
        self.rig.advance(self.random.choice([0.1, 1.1, 1.1, 6, 35]))

    def set_rules(self):
        self.allocator.set_weights({self.random.choice(self.roles): self.random.randint(1, 4)})
        quotas = random_quotas(self.random, self.roles, self.allocator.totals().total["cpus"] // 1000)
        with suppress(InvalidError):
            finish(self.allocator.check_quotas_in_steps(quotas, force=True))
            self.allocator.set_quotas(quotas)

    def check_nothing_waits_for_what_is_free(self):
        """A missed wake-up would leave a client without an offer that the explanation says it could have."""
        self.rig.advance(2.1)
        if self.overlooked() and any(agent.holds for agent in self.rig.agents):
            self.rig.advance(61)  # That a task would now end in time is noticed at the hold's next review.
        assert not (reasons := self.overlooked()), reasons

    def overlooked(self):
        for scheduler in self.rig.schedulers:
            reasons = self.allocator.why_framework(scheduler.framework)["reasons"]
            idle = any(it["code"] == "idle" for it in reasons)
            gangs = {
                (it.client.role.name, it.name or "") for it in scheduler.framework.requests if it.is_gang or it.same
            }
            waiting = [
                it for it in reasons if it["code"] == "available" and (it["role"], it.get("request")) not in gangs
            ]
            if waiting and not (idle or any(agent.merge_until < 1e9 for agent in self.rig.agents)):
                return reasons
        return None


SETTINGS = [{}, {}, {"offer_timeout": 20}, {"fair_share_half_life": 30}, {"set_aside_timeout": 50}]
LINE_SEEDS = range(100, 104)


@pytest.mark.parametrize("seed", [*range(25), 36, 79, *LINE_SEEDS])
def test_the_totals_stay_right_and_nothing_is_overlooked(new_rig, seed, monkeypatch):
    if is_sliced := seed >= 15:  # All that a large framework or cluster leaves for later turns is left for them.
        monkeypatch.setattr(frameworks, "ROLES_AT_ONCE", 1)
        monkeypatch.setattr(drf, "MANY_CLIENTS", 0)
        monkeypatch.setattr(drf, "RATINGS_PER_TURN", 5)
        monkeypatch.setattr(ledger, "LONG", 0)
        monkeypatch.setattr(cut, "MANY_KINDS", 0)
        monkeypatch.setattr(drf, "SKIPS_PER_RATING", 0)
        monkeypatch.setattr(records, "MAX_ROUND_COST", 10)
        monkeypatch.setattr(leads, "NODES_PER_STEP", 5)
        monkeypatch.setattr(lending, "LOOKS_PER_STEP", 0)
        monkeypatch.setattr(matching, "RESTARTS_PER_STEP", 1)
    if has_lines := seed in LINE_SEEDS:  # Holds wait in line, as they do in a large cluster.
        monkeypatch.setattr(granting, "PART_OF_RUN_IN_LINE", 0.25)
        monkeypatch.setattr(granting, "SPARE_ENDS", -3)
    rig = new_rig(seed=seed, **SETTINGS[seed % len(SETTINGS)])
    chaos = Chaos(rig, is_sliced, has_lines)
    for number in range(400):
        chaos.step()
        if number % 4 == 0:
            rig.allocator.check_invariants()
        if number % 20 == 0:
            chaos.check_nothing_waits_for_what_is_free()
    assert all(task.lent for task in rig.preempted)

    for scheduler in rig.schedulers:
        scheduler.call("remove_framework")
    assert all(agent.free == agent.total and not agent.filters for agent in rig.agents)
