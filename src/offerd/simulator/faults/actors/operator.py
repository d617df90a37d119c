"""An operator who changes things at random during the storm, and afterwards puts the cluster back in service."""

from collections.abc import Callable
from functools import partial
from itertools import count

from offerd.master import roles
from offerd.master.agents import draining, maintenance, removal
from offerd.master.frameworks import subscription
from offerd.master.operations import applying
from offerd.master.state.master import Master
from offerd.model.resources.algebra import Resources
from offerd.simulator.faults.actors.machine import SimulatedMachine
from offerd.simulator.faults.actors.master import SimulatedMaster
from offerd.simulator.faults.actors.reservations import choose_change
from offerd.simulator.faults.environment import FOREVER, ROLES, Environment
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.maintenance_pb2 import Schedule, Window
from offerd.wire.proto.master_pb2 import Call
from offerd.wire.proto.quota_pb2 import QuotaConfig
from offerd.wire.steps import Job


class SimulatedOperator:
    def __init__(self, env: Environment, master: SimulatedMaster, machines: list[SimulatedMachine]) -> None:
        self._env, self._master, self._machines = env, master, machines
        self._process = env.process("operator")
        self._serials = count(1)  # No weight or quota is set twice, so that each can be told from the others.
        usual = [self._set_weight, self._set_quota, self._change_resources, self._change_resources]
        rare = [self._deactivate, self._drain, self._mark_gone, self._maintain, self._bring_back]
        self._habits = usual + [habit for habit in rare if env.chance(0.3)]
        env.repeat(2.0, self._act)

    def restore(self, living: list[str]) -> None:
        """`living` are the IDs of the frameworks that still have a scheduler."""
        for machine in self._machines:
            self._bring_back(machine)
        for agent_id in map(ids.text, self._master.core.registry.unreachable):
            if all(machine.core.registered and machine.core.id != agent_id for machine in self._machines):
                self._ask(f"mark {agent_id} gone", partial(removal.mark_gone, agent_id=agent_id))
        for role in self._master.core.allocator.quotas:
            self._set_value("quota", role, None, partial(roles.remove_quota, role=role))
        for framework in self._master.core.frameworks.values():  # The others must end by themselves.
            if (framework_id := ids.text(framework.id)) not in living and framework.info.failover_timeout == FOREVER:
                self._ask(f"tear down {framework_id}", partial(subscription.tear_down, framework_id=framework_id))

    def _act(self) -> None:
        if self._env.is_injecting_faults:
            self._env.random.choice(self._habits)(self._env.random.choice(self._machines))

    def _ask(self, what: object, change: Callable[[Master], object], on_done: Callable[[], object] = bool) -> None:
        def handle(master: Master) -> object:
            self._env.trace.note("master", "gets from the operator:", what)
            return change(master)

        def done() -> None:
            self._env.trace.note("operator", "is told that this is done:", what)
            on_done()

        self._master.command(self._process, handle, done)

    def _set_weight(self, _: SimulatedMachine) -> None:
        info = pb.WeightInfo(role=self._env.random.choice(ROLES), weight=1 + next(self._serials))
        self._set_value("weight", info.role, info.weight, partial(roles.update_weights, infos=[info]))

    def _set_quota(self, _: SimulatedMachine) -> None:
        random = self._env.random
        role, amount = random.choice(ROLES), random.choice([1000, 2000, 4000]) + next(self._serials)
        guarantees = {"cpus": pb.Value.Scalar(value=amount / 1000)}
        config = QuotaConfig(role=role, guarantees=guarantees, limits=random.choice([guarantees, None]))
        self._set_value("quota", role, amount, partial(roles.update_quota, configs=[config], force=True))

    def _set_value(self, what: str, role: str, value: float | None, change: Callable[[Master], Job]) -> None:
        durability = self._env.durability

        def take(master: Master) -> Job:
            durability.value_taken(what, role, value)  # It may be in force before the last step.
            return change(master)

        self._ask(f"{what} of {role} = {value}", take, partial(durability.value_acknowledged, what, role, value))

    def _change_resources(self, machine: SimulatedMachine) -> None:
        env, agent_id = self._env, machine.core.id
        if not (agent := self._master.core.agents.get(ids.encode(agent_id))):
            return
        unused = Resources.sum([agent.account.free, *(offer.taken for offer in agent.account.offers)])
        if change := choose_change(env, unused, env.random.choice(ROLES), machine.hostname, agent_id):

            def on_done() -> None:
                if change.mark:
                    change.mark.promised = True

            self._ask(change.operation, lambda master: applying.operate(master, agent_id, change.operation), on_done)

    def _deactivate(self, machine: SimulatedMachine) -> None:
        agent_id = pb.AgentID(value=machine.core.id)
        self._ask(f"deactivate {agent_id.value}", partial(draining.deactivate_agent, agent_id=agent_id))

    def _drain(self, machine: SimulatedMachine) -> None:
        call = Call.DrainAgent(agent_id=pb.AgentID(value=machine.core.id), mark_gone=self._env.chance(0.3))
        machine.may_be_shut_down |= call.mark_gone
        self._ask(call, partial(draining.drain_agent, call=call))

    def _mark_gone(self, machine: SimulatedMachine) -> None:
        agent_id, machine.may_be_shut_down = machine.core.id, True
        on_done = partial(self._env.durability.gone.append, ids.encode(agent_id))
        self._ask(f"mark {agent_id} gone", partial(removal.mark_gone, agent_id=agent_id), on_done)

    def _maintain(self, machine: SimulatedMachine) -> None:
        named, machine.may_be_shut_down = [_machine_id(machine)], True
        window = Window(machine_ids=named, unavailability=pb.Unavailability(start=pb.TimeInfo(nanoseconds=0)))
        schedule = partial(maintenance.update_schedule, schedule=Schedule(windows=[window]))
        down = partial(maintenance.start_maintenance, machines=named)

        def take_down() -> None:
            if self._env.is_injecting_faults:
                self._ask(f"{machine.hostname} down", down)

        self._ask(f"schedule {machine.hostname}", schedule)
        self._process.call_later(self._env.random.uniform(0, 5), take_down)

    def _bring_back(self, machine: SimulatedMachine) -> None:
        registry, agent_id = self._master.core.registry, pb.AgentID(value=machine.core.id)
        if _machine_id(machine) in registry.down_machines.values():
            self._ask(f"{machine.hostname} up", partial(maintenance.stop_maintenance, machines=[_machine_id(machine)]))
        if agent_id.SerializeToString() in registry.deactivated:
            self._ask(f"reactivate {agent_id.value}", partial(draining.reactivate_agent, agent_id=agent_id))


def _machine_id(machine: SimulatedMachine) -> pb.MachineID:
    return pb.MachineID(hostname=machine.hostname, ip=machine.ip)
