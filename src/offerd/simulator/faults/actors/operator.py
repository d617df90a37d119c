"""An operator who changes things at random while faults are injected, and then puts the cluster back in service."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from offerd.model.resources.algebra import Resources
from offerd.simulator.faults.actors.machine import SimulatedMachine
from offerd.simulator.faults.actors.master import MASTER_HOST, ResourceOperation, SimulatedMaster
from offerd.simulator.faults.actors.reservations import choose_change
from offerd.simulator.faults.environment import FOREVER, ROLES, Environment
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Call


class SimulatedOperator:
    def __init__(
        self,
        env: Environment,
        master: SimulatedMaster,
        machines: list[SimulatedMachine],
        *,
        divides_resources: bool = True,
    ) -> None:
        self._env, self._master, self._machines = env, master, machines
        self._process = env.process("operator")
        self._serials = count(1)  # No weight or quota is set twice, so that each can be told from the others.
        usual = [self._set_weight, self._set_quota, self._change_resources, self._change_resources]
        usual = usual if divides_resources else [self._set_weight]
        rare = [self._deactivate, self._drain, self._mark_gone, self._maintain, self._bring_back]
        self._actions = usual + [action for action in rare if env.chance(0.3)]
        env.repeat(2.0, self._act)

    def restore(self, living: list[str]) -> None:
        """Undo all that keeps the cluster from working. `living` has the IDs of the frameworks with a scheduler."""
        core = self._master.core
        for machine in self._machines:
            self._bring_back(machine)
        for agent_id in map(ids.text, core.registry.unreachable):
            if all(machine.core.registered and machine.core.id != agent_id for machine in self._machines):
                self._send(f"mark {agent_id} gone", operator_call("MARK_AGENT_GONE", agent_id={"value": agent_id}))
        for role in core.allocator.quotas:
            self._set_value("quota", role, None, operator_call("REMOVE_QUOTA", role=role))
        for framework in core.frameworks.values():
            name = ids.text(framework.id)
            if name not in living and framework.info.failover_timeout == FOREVER:  # The master times the others out.
                self.tear_down(name)

    def tear_down(self, framework_id: str) -> None:
        self._send(f"tear down {framework_id}", operator_call("TEARDOWN", framework_id={"value": framework_id}))

    def call_off_maintenance(self) -> None:
        if self._master.core.windows:
            self._send("schedule nothing", operator_call("UPDATE_MAINTENANCE_SCHEDULE", schedule={}))

    def _act(self) -> None:
        if self._env.is_injecting_faults:
            self._env.random.choice(self._actions)(self._env.random.choice(self._machines))

    def _send(
        self,
        description: object,
        call: Call | ResourceOperation,
        on_done: Callable[[], object] = lambda: None,
        on_received: Callable[[], object] = lambda: None,
    ) -> None:
        def received() -> None:
            self._env.trace.note(MASTER_HOST, "gets from the operator:", description)
            on_received()

        def done() -> None:
            self._env.trace.note("operator", "is told that this is done:", description)
            on_done()

        self._master.operate(self._process, call, received, done)

    def _set_weight(self, _: SimulatedMachine) -> None:
        info = pb.WeightInfo(role=self._env.random.choice(ROLES), weight=1 + next(self._serials))
        self._set_value("weight", info.role, info.weight, operator_call("UPDATE_WEIGHTS", weight_infos=[info]))

    def _set_quota(self, _: SimulatedMachine) -> None:
        random = self._env.random
        role, amount = random.choice(ROLES), random.choice([1000, 2000, 4000]) + next(self._serials)
        guarantees = {"cpus": pb.Value.Scalar(value=amount / 1000)}
        config = {"role": role, "guarantees": guarantees, "limits": random.choice([guarantees, None])}
        self._set_value("quota", role, amount, operator_call("UPDATE_QUOTA", quota_configs=[config], force=True))

    def _set_value(self, setting: str, role: str, value: float | None, call: Call) -> None:
        acknowledged = partial(self._env.durability.value_acknowledged, setting, role, value)
        received = partial(self._env.durability.value_received, setting, role, value)
        self._send(f"{setting} of {role} = {value}", call, acknowledged, received)

    def _change_resources(self, machine: SimulatedMachine) -> None:
        env, agent_id = self._env, machine.core.id
        if (agent := self._master.core.agents.get(ids.encode(agent_id))) is None:
            return
        unallocated = Resources.sum([agent.account.free, *(offer.taken for offer in agent.account.offers)])
        if change := choose_change(env, unallocated, env.random.choice(ROLES), machine.hostname, agent_id):
            self._send(change.operation, ResourceOperation(agent_id, change.operation), change.on_acknowledged)

    def _deactivate(self, machine: SimulatedMachine) -> None:
        self._send(
            f"deactivate {machine.core.id}", operator_call("DEACTIVATE_AGENT", agent_id={"value": machine.core.id})
        )

    def _drain(self, machine: SimulatedMachine) -> None:
        call = operator_call("DRAIN_AGENT", agent_id={"value": machine.core.id}, mark_gone=self._env.chance(0.3))
        machine.may_be_shut_down |= call.drain_agent.mark_gone
        self._send(call.drain_agent, call)

    def _mark_gone(self, machine: SimulatedMachine) -> None:
        agent_id, machine.may_be_shut_down = machine.core.id, True
        on_done = partial(self._env.durability.gone_agents.append, agent_id)
        self._send(f"mark {agent_id} gone", operator_call("MARK_AGENT_GONE", agent_id={"value": agent_id}), on_done)

    def _maintain(self, machine: SimulatedMachine) -> None:
        named, machine.may_be_shut_down = [machine_id_of(machine)], True
        schedule = {"windows": [{"machine_ids": named, "unavailability": {"start": {"nanoseconds": 0}}}]}

        def take_down() -> None:
            if self._env.is_injecting_faults:
                self._send(f"{machine.hostname} down", operator_call("START_MAINTENANCE", machines=named))

        self._send(f"schedule {machine.hostname}", operator_call("UPDATE_MAINTENANCE_SCHEDULE", schedule=schedule))
        self._process.call_later(self._env.random.uniform(0, 5), take_down)

    def _bring_back(self, machine: SimulatedMachine) -> None:
        registry, agent_id = self._master.core.registry, machine.core.id
        if (machine_id := machine_id_of(machine)) in registry.down_machines.values():
            self._send(f"{machine.hostname} up", operator_call("STOP_MAINTENANCE", machines=[machine_id]))
        if ids.encode(agent_id) in registry.deactivated:
            self._send(f"reactivate {agent_id}", operator_call("REACTIVATE_AGENT", agent_id={"value": agent_id}))


def operator_call(name: str, **payload: object) -> Call:
    fields: dict[str, Any] = {"type": name, name.lower(): payload}
    return Call(**fields)


def machine_id_of(machine: SimulatedMachine) -> pb.MachineID:
    return pb.MachineID(hostname=machine.hostname, ip=machine.ip)
