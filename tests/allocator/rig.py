"""The real allocator on virtual time, with frameworks that are told what to do, or that run a workload."""

import itertools
import math
import random

from offerd.allocator import Allocator, AllocatorSettings, Quota, Reported
from offerd.model.resources.algebra import Resources
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.kinds import Reservation, plain_kind
from offerd.model.resources.operations import Conversion
from offerd.model.resources.text_forms import parse_attributes, parse_quantities, parse_resources
from offerd.simulator.clock import Process, Timeline
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import AttributeConstraint, OfferConstraints
from offerd.wire.steps import finish

FOREVER = 1e6
Selector = AttributeConstraint.Selector
PSEUDO = {"hostname": Selector.HOSTNAME, "region": Selector.REGION, "zone": Selector.ZONE}


def res(text):
    return parse_resources(text) if isinstance(text, str) else text


def revocable(text):
    return res(text).map_kinds(lambda kind: kind.as_revocable)


def reserve(resources, role):
    """The conversion that adds a dynamic reservation."""
    pushed = Reservation(type=Reservation.DYNAMIC, role=role)
    reserved = res(resources).map_kinds(lambda kind: kind.with_reservations([*kind.message().reservations, pushed]))
    return Conversion(res(resources), reserved)


def amounts(*grants):
    """Scalars by name, as floats."""
    return {name: it / 1000 for name, it in Resources.sum(grant.resources for grant in grants).quantities.items()}


def selector(name):
    return Selector(pseudoattribute_type=PSEUDO[name]) if name in PSEUDO else Selector(attribute_name=name)


def constraint(name, predicate="text_equals", **fields):
    return AttributeConstraint(selector=selector(name), predicate={predicate: fields})


def offer_constraints(role, *groups):
    return OfferConstraints(role_constraints={role: {"groups": [{"attribute_constraints": it} for it in groups]}})


def request(resources, distinct=None, same=None, agent=None, seconds=None, **fields):
    """`seconds` is the time limit."""
    fields |= {"time_limit": {"nanoseconds": int(seconds * 1e9)}} if seconds else {}
    return pb.Request(
        resources=to_messages(slot(resources) if isinstance(resources, str) else resources),
        distinct=distinct and selector(distinct),
        same=same and selector(same),
        agent_id=agent and pb.AgentID.FromString(agent.id),
        **fields,
    )


def slot(text):
    """Like `res`, but `ports:2` is allowed."""
    parts = text.split(";")
    counts = [part for part in parts if part.startswith("ports:") and "[" not in part]
    any_ports = Resources.of((plain_kind("ports"), int(part[6:]) * 1000) for part in counts)
    return res(";".join(part for part in parts if part not in counts)) + any_ports


class Rig:
    """Each action settles before it returns, unless it is made by a workload in answer to an offer."""

    def __init__(self, seed=0, **settings):
        self.timeline, self.random = Timeline(now=1000.0), random.Random(seed)
        self.clock = Process(self.timeline)
        self.allocator = Allocator(AllocatorSettings(**settings), self.clock, self, self.random.random)
        self.agents, self.schedulers, self.preempted = [], [], []
        self.serials = itertools.count()
        self.settling = False

    def offered(self, framework, offers):
        scheduler = framework.owner
        scheduler.events.append(offers)
        if scheduler.behaviour:
            self.clock.call_soon(lambda: [scheduler.behaviour(offer) for offer in offers if offer.open])

    def rescinded(self, offer):
        offer.framework.owner.rescinds.append(offer)

    def preempt(self, allocation):
        self.preempted.append(allocation)

    def settle(self):
        self.advance(0)

    def advance(self, seconds):
        if not self.settling:
            self.settling = True
            end = self.timeline.now + seconds
            while self.timeline.step(end):
                self.timeline.settle()
            self.settling = False

    def agent(self, resources="cpus:4;mem:4096", attributes="", region=None, settle=True):
        name = f"agent{next(self.serials)}"
        domain = region and {"fault_domain": {"region": {"name": region}, "zone": {"name": f"{region}-1"}}}
        info = pb.AgentInfo(hostname=name, attributes=parse_attributes(attributes), domain=domain)
        self.agents.append(self.allocator.add_agent(ids.encode(name), info, res(resources)))
        if settle:
            self.settle()
        return self.agents[-1]

    def subscribe(self, *roles, **options):
        self.schedulers.append(scheduler := Scheduler(self, roles or ("*",), **options))
        self.settle()
        return scheduler

    def quota(self, force=False, **by_role):
        """`a_b=("cpus:1", "cpus:2")` is the guarantee and the limit of role a/b."""
        quotas = {role.replace("_", "/"): Quota(*map(parse_quantities, it)) for role, it in by_role.items()}
        finish(self.allocator.check_quotas_in_steps(quotas, force))
        self.allocator.set_quotas(quotas)
        self.settle()

    def end(self, *allocations):
        for allocation in allocations:
            self.allocator.release(allocation)
        self.settle()


class Scheduler:
    def __init__(self, rig, roles, name=None, able=(), suppressed=False, constraints=None, minimum=None, then=None):
        self.rig, self.allocator, self.roles = rig, rig.allocator, roles
        self.events, self.rescinds, self.launched = [], [], []
        self.behaviour = then and (lambda offer: then(self, offer))
        name = name or f"framework{next(rig.serials)}"
        self.info = pb.FrameworkInfo(
            user="nobody", name=name, roles=roles, capabilities=[{"type": it} for it in ("MULTI_ROLE", *able)]
        )
        if minimum is not None:
            entries = [{"quantities": {key: {"value": value} for key, value in it.items()}} for it in minimum]
            self.info.offer_filters[roles[0]].CopyFrom(
                pb.OfferFilters(min_allocatable_resources={"quantities": entries})
            )
        subscription = self.allocator.read_subscription(self.info, roles if suppressed else (), constraints)
        self.framework = self.allocator.add_framework(ids.encode(name), self)
        self.allocator.update_framework(self.framework, subscription)
        self.allocator.activate_framework(self.framework)

    @property
    def offers(self):
        return list(self.framework.offers)

    @property
    def offered(self):
        return amounts(*self.offers)

    @property
    def tasks(self):
        self.launched = [allocation for allocation in self.launched if allocation.open]
        return self.launched

    def launch(self, *tasks, offers=None, refuse=0):
        acceptance = self.allocator.accept(offers or self.offers)
        allocations = [acceptance.take(res(task), self) for task in tasks]
        self.launched += allocations
        acceptance.finish(refuse)
        self.rig.settle()
        return allocations

    def run(self, agent, resources, role=None, age=0, time_limit=math.inf):
        """As if a returning agent had reported the task."""
        reported = Reported(self.framework, role or self.roles[0], [(res(resources), self)], [age], time_limit)
        self.launched += self.allocator.charge(agent, [reported])[0]
        return self.launched[-1]

    def decline(self, refuse=FOREVER, offers=None):
        for offer in offers or self.offers:
            self.allocator.decline(offer, refuse)
        self.rig.settle()

    def call(self, name, *arguments):
        getattr(self.allocator, name)(self.framework, *arguments)
        self.rig.settle()

    def request(self, *requests):
        self.call("request", requests)

    def update(self, *roles, suppressed=(), constraints=None):
        self.roles = self.info.roles[:] = roles
        self.call("update_framework", self.allocator.read_subscription(self.info, suppressed, constraints))

    def why(self, request_name=None):
        return {it["code"]: it for it in self.allocator.why_framework(self.framework, request_name)["reasons"]}


def asker(rig, *requests, role="ask", **options):
    scheduler = rig.subscribe(role, suppressed=True, **options)
    scheduler.request(*requests)
    return scheduler


def declining(refuse=5.0):
    return lambda scheduler, offer: scheduler.decline(refuse, [offer])


def launching(task, most=10**9, per_offer=1, refuse=5.0):
    """Keeps up to `most` tasks of one size running."""
    task = res(task)

    def behave(scheduler, offer):
        count, rest = 0, offer.resources
        while count < per_offer and len(scheduler.tasks) + count < most and task in rest:
            count, rest = count + 1, rest - task
        if count:
            scheduler.launch(*[task] * count, offers=[offer])
        else:
            scheduler.decline(refuse, [offer])

    return behave
