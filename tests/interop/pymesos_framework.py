"""Squares numbers on a cluster. Usage: pymesos_framework.py scheduler MASTER COUNT"""

import getpass
import json
import sys
import time

from pymesos import Executor, MesosExecutorDriver, MesosSchedulerDriver, Scheduler, decode_data, encode_data


def scalar(name, value):
    return {"name": name, "type": "SCALAR", "scalar": {"value": value}}


class Squarer(Executor):
    def launchTask(self, driver, task):
        square = str(int(decode_data(task["data"])) ** 2).encode()
        for state in ("TASK_RUNNING", "TASK_FINISHED"):
            status = {"task_id": task["task_id"], "state": state, "timestamp": time.time()}
            driver.sendStatusUpdate({**status, "data": encode_data(square)})

    def frameworkMessage(self, driver, message):
        driver.sendFrameworkMessage(message)

    def shutdown(self, driver):
        driver.stop()


class Squares(Scheduler):
    def __init__(self, count):
        self.count, self.launched = count, 0
        self.result = {"states": {}, "squares": {}}

    def resourceOffers(self, driver, offers):
        for offer in offers:
            cpus = sum(it["scalar"]["value"] for it in offer["resources"] if it["name"] == "cpus")
            tasks = [self.next_task(offer)] if cpus >= 1.1 and self.launched < self.count else []
            driver.launchTasks(offer["id"], tasks, {"refuse_seconds": 0.1})

    def next_task(self, offer):
        number, self.launched = str(self.launched), self.launched + 1
        return {
            "name": number,
            "task_id": {"value": number},
            "agent_id": offer["agent_id"],
            "resources": [scalar("cpus", 1), scalar("mem", 32)],
            "data": encode_data(number.encode()),
            "executor": {
                "executor_id": {"value": "squarer"},
                "command": {"shell": False, "value": sys.executable, "arguments": [sys.executable, __file__]},
                "resources": [scalar("cpus", 0.1), scalar("mem", 32)],
            },
        }

    def statusUpdate(self, driver, status):
        number = status["task_id"]["value"]
        self.result["states"].setdefault(number, []).append(status["state"])
        if status["state"] == "TASK_FINISHED":
            self.result["squares"][number] = int(decode_data(status["data"]))
            if len(self.result["squares"]) == self.count:
                driver.sendFrameworkMessage({"value": "squarer"}, status["agent_id"], encode_data(b"hello"))
        elif status["state"] != "TASK_RUNNING":
            driver.stop()

    def frameworkMessage(self, driver, executor_id, agent_id, message):
        self.result["echo"] = decode_data(message).decode()
        driver.stop()


if sys.argv[1:2] == ["scheduler"]:
    squares = Squares(int(sys.argv[3]))
    MesosSchedulerDriver(squares, {"user": getpass.getuser(), "name": "squares"}, sys.argv[2]).run()
    print(json.dumps(squares.result))
else:
    MesosExecutorDriver(Squarer()).run()
