"""Runs two tasks in turn. The first ends once FOLDER/go exists. Usage: pymesos_survivor.py MASTER FOLDER"""

import getpass
import json
import sys

from pymesos import MesosSchedulerDriver, Scheduler

master, folder = sys.argv[1:]


class Survivor(Scheduler):
    def __init__(self):
        self.commands = {"first": f"cd {folder}; touch started; until [ -e go ]; do sleep 0.05; done", "second": "true"}
        self.ends = {}

    def resourceOffers(self, driver, offers):
        for offer in offers:
            has_cpu = any(it["name"] == "cpus" for it in offer["resources"])
            tasks = [self.next_task(offer)] if has_cpu and self.commands else []
            driver.launchTasks(offer["id"], tasks, {"refuse_seconds": 0.1})

    def next_task(self, offer):
        name = next(iter(self.commands))
        amounts = {"cpus": 1, "mem": 32}
        return {
            "name": name,
            "task_id": {"value": name},
            "agent_id": offer["agent_id"],
            "resources": [{"name": it, "type": "SCALAR", "scalar": {"value": amounts[it]}} for it in amounts],
            "command": {"value": self.commands.pop(name)},
        }

    def statusUpdate(self, driver, status):
        if status["state"] not in ("TASK_STARTING", "TASK_RUNNING"):
            self.ends[status["task_id"]["value"]] = status["state"]
        if len(self.ends) == 2:
            driver.stop()


survivor = Survivor()
MesosSchedulerDriver(survivor, {"user": getpass.getuser(), "name": "survivor"}, master).run()
print(json.dumps(survivor.ends))
