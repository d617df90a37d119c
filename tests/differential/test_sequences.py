"""Seeded sequences of calls, valid and not. DIFFERENTIAL_SEEDS=4,5 chooses others."""

import json
from functools import partial
from itertools import count
from random import Random
from urllib.parse import urlencode

import pytest

from harness import wire
from harness.messages import amount, ident
from harness.scheduler import PATH
from harness.waiting import eventually
from offerd.wire.proto import maintenance_pb2, master_pb2, mesos_pb2, quota_pb2, scheduler_pb2

from . import samples
from .mutation import mutate

pytestmark = pytest.mark.interop

FORM = {"Content-Type": "application/x-www-form-urlencoded"}
Operation, Subscribe = mesos_pb2.Offer.Operation, scheduler_pb2.Call.Subscribe
_markers = count()


def holdings(side):
    """The agent's total, with each resource as one fact."""
    return [str(sorted(side.facts(it))) for it in side.master.total_resources(side.agent)]


def settings(side):
    reads = ("GET_WEIGHTS", "GET_MAINTENANCE_SCHEDULE", "GET_MAINTENANCE_STATUS")
    # Mesos goes on listing a role whose quota was cleared, so only amounts are compared.
    quotas = [
        f"{key} {role} {sorted(it.items())}"
        for key in ("limits", "guarantees")
        for role, it in side.master.quotas(key).items()
    ]
    return {name: side.master.query(name) for name in reads} | {"total": holdings(side), "quotas": quotas}


def operator_step(method, path, body, headers, side):
    body = side.fill(body)
    if headers is FORM:
        body = urlencode({k: v if isinstance(v, str) else json.dumps(v) for k, v in body.items()}).encode()
    status = side.status(side.master.request(method, path, body, headers))
    return {"status": status, "changes": side.changes(settings(side)) if status < 400 else None}


def legacy_request(random):
    def changed(kind, items):
        return [mutate(random, kind.DESCRIPTOR, item) for item in items]

    path, listed, resources = random.choice(
        [
            ("/reserve", "resources", samples.reservable(random)),
            ("/unreserve", "resources", samples.reservable(random)),
            ("/create-volumes", "volumes", [samples.volume(random)]),
            ("/destroy-volumes", "volumes", [samples.volume(random)]),
        ]
    )
    form = {"slaveId": random.choice(["$agent"] * 9 + ["stranger"]), listed: changed(mesos_pb2.Resource, resources)}
    if random.random() < 0.1:
        del form[random.choice(list(form))]
    machines = changed(mesos_pb2.MachineID, random.sample(samples.MACHINES, random.choice([0, 1, 1, 1, 2])))
    requests = [
        *[("POST", path, form, FORM)] * 4,
        ("POST", "/teardown", {random.choice(["frameworkId", "other"]): "stranger"}, FORM),
        ("PUT", "/weights", changed(mesos_pb2.WeightInfo, samples.weights(random)), None),
        ("POST", "/quota", *changed(quota_pb2.QuotaRequest, [samples.quota_request(random)]), None),
        ("DELETE", "/quota" + random.choice(["/db", "/db/a", "/ads", "/ads/", ""]), None, None),
        ("POST", "/maintenance/schedule", *changed(maintenance_pb2.Schedule, [samples.schedule(random)]), None),
        ("POST", random.choice(["/machine/down", "/machine/up"]), machines, None),
    ]
    method, path, body, headers = random.choice(requests)
    return method if random.random() < 0.95 else random.choice(["PUT", "DELETE"]), f"/master{path}", body, headers


def test_operator_calls_and_legacy_requests(pair, seed):
    random = Random(seed)
    pair.begin(lambda side: side.start(samples.RESOURCES))
    for _ in range(300):
        call = mutate(random, master_pb2.Call.DESCRIPTOR, samples.operator_call(random))
        if call.get("type") == "SUBSCRIBE":
            continue
        request = ("POST", "/api/v1", call, None) if random.random() < 0.6 else legacy_request(random)
        pair.compare(json.dumps(request[:3]), partial(operator_step, *request))
    pair.finish()


def scheduler_step(call, side):
    """The status code, and the updates that came before the answer to a later reconciliation."""
    framework, marker = side.framework, f"marker{next(_markers)}"
    first = len(framework.events)
    headers = {"Mesos-Stream-Id": framework.headers["Mesos-Stream-Id"]}
    status = side.status(side.master.request("POST", PATH, side.fill(call), headers))
    framework.reconcile(marker)
    events = [it for it in framework.events[first:] if it["type"].startswith("UPDATE") and marker not in str(it)]
    for event in events:
        side.said(event[event["type"].lower()]["status"].get("message", ""))
    return {"status": status, "events": events}


def test_scheduler_calls(pair, seed):
    random = Random(seed)
    capabilities = random.choice([[], ["PARTITION_AWARE"]])
    pair.begin(lambda side: (side.start(samples.RESOURCES), side.join("web", capabilities=capabilities)))
    for _ in range(200):
        call = mutate(random, scheduler_pb2.Call.DESCRIPTOR, samples.scheduler_call(random))
        if call.get("type") != "TEARDOWN":
            pair.compare(json.dumps(call), partial(scheduler_step, call))
    pair.finish()


def subscribe_step(subscribe, side):
    info = subscribe.get("framework_info")
    call = {
        "type": "SUBSCRIBE",
        "subscribe": subscribe,
        "framework_id": info.get("id") if isinstance(info, dict) else None,
    }
    stream = wire.Stream(side.master.port, PATH, call)
    try:
        first = eventually(lambda: stream.events)[0] if stream.status == 200 else {}
        side.said(first.get("error", {}).get("message", ""))
        if first.get("type") == "SUBSCRIBED":
            assert side.master.post("TEARDOWN", framework_id=first["subscribed"]["framework_id"]) == 200
        return {"status": stream.status, "first": first.get("type")}
    finally:
        stream.close()


def test_subscriptions_and_their_updates(pair, seed):
    random = Random(seed)
    pair.begin(lambda side: (side.start(samples.RESOURCES), side.join("web", user="nobody")))
    for _ in range(100):
        subscribe = mutate(random, Subscribe.DESCRIPTOR, samples.subscription(random))
        pair.compare(json.dumps(subscribe), partial(subscribe_step, subscribe))
        update = samples.subscription(random)
        update["framework_info"]["id"] = ident("$framework")
        update = mutate(random, scheduler_pb2.Call.UpdateFramework.DESCRIPTOR, update)
        call = {"type": "UPDATE_FRAMEWORK", "framework_id": ident("$framework"), "update_framework": update}
        pair.compare(json.dumps(call), partial(scheduler_step, call))
    pair.finish()


def accept_step(operation, side):
    framework = side.framework
    offers = framework.offers(cpus=500)
    accept = {"offer_ids": [it["id"] for it in offers], "operations": [operation], "filters": {"refuse_seconds": 0}}
    try:
        result = scheduler_step({"type": "ACCEPT", "framework_id": ident("$framework"), "accept": accept}, side)
    finally:
        framework.decline(offers, refuse=0)  # They are still open if the call was malformed.
    agent = side.master.agents()[side.agent.id]
    used = {name: amount(agent.get("allocated_resources", []), name) for name in ("cpus", "mem")}
    return result | {"changes": side.changes({"used": used, "total": holdings(side)})}


def start_and_pause(side):
    side.start(samples.RESOURCES)
    side.join("web", capabilities=["SHARED_RESOURCES"])
    side.agent.pause()


def test_offer_operations(pair, seed):
    """The agents are paused, so only the masters' verdicts are compared, and no made-up command is ever run."""
    random = Random(seed)
    pair.begin(start_and_pause)
    for number in range(200):
        operation = mutate(random, Operation.DESCRIPTOR, samples.offer_operation(random, f"n{number}"))
        if '"task_id"' in json.dumps(operation) or operation.get("type") != "LAUNCH_GROUP":  # Mesos leaks its executor.
            pair.compare(json.dumps(operation), partial(accept_step, operation))
    pair.finish()
