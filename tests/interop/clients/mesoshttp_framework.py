"""Runs a command as each of several tasks on mesoshttp, each on a whole offer, and prints their states.

Usage: mesoshttp_framework.py MASTER USER COMMAND TASK_ID...
"""

import json
import sys

from mesoshttp.client import MesosClient

master, user, command, *waiting = sys.argv[1:]
states = {name: [] for name in waiting}
client = MesosClient(mesos_urls=[f"http://{master}"], frameworkUser=user, max_reconnect=1)


def on_offers(offers):
    for offer in offers:
        if not waiting:
            offer.decline()
            continue
        name = waiting.pop(0)
        task = {
            "name": name,
            "task_id": {"value": name},
            "agent_id": offer.get_offer()["agent_id"],
            "resources": offer.get_offer()["resources"],
            "command": {"value": command, "environment": {"variables": [{"name": "NAME", "value": name}]}},
        }
        offer.accept([task], {"filters": {"refuse_seconds": 0}})


def on_update(update):
    states[update["status"]["task_id"]["value"]].append(update["status"]["state"])
    if all("TASK_FINISHED" in seen for seen in states.values()):
        client.tearDown()  # This takes effect only with the next event.
        client.get_driver().tearDown()


client.on(MesosClient.OFFERS, on_offers)
client.on(MesosClient.UPDATE, on_update)
client.register()
print(json.dumps(states))
