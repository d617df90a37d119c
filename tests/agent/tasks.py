"""Command tasks on a real agent."""

from pathlib import Path

from harness import messages as m

WAIT_FOR_GO = "until [ -e go ]; do sleep 0.02; done"


def command_task(agent, name, value, resources=None, **command):
    resources = resources or [m.cpus(0.1), m.mem(32)]
    ids = {"name": name, "task_id": m.ident(name), "agent_id": m.ident(agent.id)}
    return ids | {"resources": resources, "command": {"value": value, **command}}


def start(framework, agent, name, script):
    """The PID of the task, once it runs."""
    framework.launch(agent, command_task(agent, name, script))
    return framework.update(name, state="TASK_RUNNING")["container_status"]["executor_pid"]


def latest(framework, name):
    return f"/frameworks/{framework.id}/executors/{name}/runs/latest"


def sandbox(agent, framework, name):
    return Path(f"{agent.flags['work_dir']}/slaves/{agent.id}{latest(framework, name)}")


def output(agent, framework, name, file="stdout"):
    return m.decode(agent.query("READ_FILE", path=f"{latest(framework, name)}/{file}", offset=0)["data"]).decode()
