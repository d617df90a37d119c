"""The cores of the jobs framework, the master and the agents on virtual time, with only the faults that a test makes.

`offerd.simulator.faults.jobs.tasks` lists the variables that say what a task does.
"""

import pytest

from offerd.client.jobs.definitions import BatchJob, JobDefinition, Manifest, ServiceDefinition
from offerd.jobs.access import Caller
from offerd.jobs.views import Views
from offerd.model.access.evaluator import Permits
from offerd.simulator.faults.actors.master import MASTER_HOST, SimulatedMaster
from offerd.simulator.faults.actors.operator import operator_call
from offerd.simulator.faults.environment import SHORT_DELAYS, Environment
from offerd.simulator.faults.jobs.daemon import SimulatedJobs
from offerd.simulator.faults.jobs.tasks import ScriptedMachine
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Event


def finish(steps):
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def settings(**given):
    """Names in capitals become the task's variables."""
    env = {name: str(given.pop(name)) for name in list(given) if name.isupper()}
    return {"command": ["work"], "cpus": 1, "mem": 32, "env": env} | given


class Cluster:
    """Each agent has 3 CPUs and 8 ports, and each task takes one CPU unless it says otherwise."""

    def __init__(self, env, agents):
        self.env, env.is_injecting_faults, env.network.latency = env, False, SHORT_DELAYS
        self.master = SimulatedMaster(env)
        self.machines = {f"agent{number}": ScriptedMachine(env, self.master, number) for number in range(agents)}
        self.jobs = SimulatedJobs(self.master)
        self.caller = self.user(None)
        self.until(lambda: len(self.master.core.agents) == agents)
        self.advance(0.1)

    @property
    def core(self):
        return self.jobs.core

    @property
    def views(self):
        return Views(self.core, self.caller)

    @property
    def now(self):
        return self.env.timeline.now

    def user(self, name):
        return Caller(Permits(name), "nobody")

    def advance(self, seconds):
        self.env.timeline.advance(seconds)

    def until(self, condition, seconds=120, always=lambda: True):
        deadline = self.now + seconds
        while not condition():
            assert always()
            assert self.now < deadline
            self.advance(0.1)

    def submit(self, caller=None, **given):
        job = BatchJob.from_settings(settings(**{"SECONDS": 1} | given))
        return str(self.core.submit(caller or self.caller, job).id)

    def job(self, name):
        return self.views.job(self.core.job(self.caller, name))

    def wait(self, name, seconds=120):
        self.until(lambda: self.job(name).ended, seconds)
        return self.job(name)

    def attempts(self, name):
        """The attempts of a job or a service, the first to be launched first."""
        of = self.core.services.by_name.get(name) or self.core.job(self.caller, name)
        return sorted(finish(self.views.attempts(of, 10_000)).items, key=lambda it: (it.launched, it.index))

    def deploy(self, name="web", **given):
        given = {"ports": 1, "health": {"tcp": True, "interval": 1, "start_period": 3}} | given
        manifest = Manifest(service={name: ServiceDefinition.from_settings(settings(**given))})
        return self.core.apply(self.caller, manifest)[0]

    def service(self, name="web"):
        return self.views.service(self.core.service(self.caller, name), in_full=True)

    def settle(self, name="web", **how):
        self.until(lambda: self.service(name).state == "running", **how)
        return self.service(name)

    def define(self, **jobs):
        given = {name: JobDefinition.from_settings(settings(**{"SECONDS": 1} | it)) for name, it in jobs.items()}
        return self.core.apply(self.caller, Manifest(job=given))

    def runs(self, name):
        """The runs of a definition, the earliest first."""
        return [it for it in reversed(self.views.jobs(10_000).items) if it.schedule == name]

    def tasks(self, work):
        """What has really run of a job or a service."""
        return [it for it in self.jobs.tasks.values() if it.started and it.work == work]

    def running(self, work):
        return [it for it in self.tasks(work) if it.running]

    def operate(self, name, **payload):
        done = []
        self.master.operate(self.env.process("operator"), operator_call(name, **payload), list, lambda: done.append(1))
        self.until(lambda: done)

    def report(self, task, state, **fields):
        """Give the jobs framework an update that only a rare order of faults brings about."""
        status = pb.TaskStatus(task_id={"value": task.id}, agent_id={"value": task.agent_id}, state=state, **fields)
        [framework] = self.core.state.frameworks.values()
        framework.receive(Event(type=Event.UPDATE, update={"status": status}))

    def cut_off(self, hostname, seconds):
        self.env.network.block(hostname, MASTER_HOST, seconds)
        self.env.network.block(MASTER_HOST, hostname, seconds)

    def restart(self, seconds=0.0):
        """Kill the jobs framework once all is stored, and wait until it is back."""
        self.advance(0.05)
        self.jobs.down_until = self.now + seconds
        self.jobs.process.die()
        self.advance(seconds)
        self.until(lambda: self.jobs.process.alive)


@pytest.fixture
def agents():
    return 3


@pytest.fixture
def sim(agents):
    env = Environment(1)
    with env.trace.capturing_logs():
        yield Cluster(env, agents)
