import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from offerd.daemons.prometheus import EXPIRY
from offerd.model.metrics import BUCKETS, Family, Histogram

from .conftest import GUEST, ODD_NAME, ODD_ROLE

ROOT = Path(__file__).parents[2]


def scrape(daemon):
    answer = daemon.request("GET", "/metrics")
    assert answer.status == 200
    families = list(text_string_to_metric_families(answer.body.decode()))
    assert len({it.name for it in families}) == len(families)
    assert all(it.documentation and it.type != "unknown" for it in families)
    samples = [it for family in families for it in family.samples]
    assert len({(it.name, *sorted(it.labels.items())) for it in samples}) == len(samples)
    return samples


def value(samples, name, **labels):
    [found] = [it.value for it in samples if it.name == name and labels.items() <= it.labels.items()]
    return found


def test_both_forms_have_the_same_samples(watched):
    samples, snapshot = scrape(watched.master), watched.master.get("/metrics/snapshot")
    assert value(samples, "offerd_master_tasks", state="running") == snapshot["master/tasks_running"] == 1
    assert value(samples, "offerd_master_tasks_ended_total", state="killed") == snapshot["master/tasks_killed"] == 1
    assert value(samples, "offerd_master_resource_used", resource="cpus") == snapshot["master/cpus_used"] == 1
    assert value(samples, "offerd_master_resource_capacity", resource="licences") == 7
    assert value(samples, "offerd_master_task_end_reasons_total", state="error", reason="task_invalid") == 1
    samples, snapshot = scrape(watched.agent), watched.agent.get("/metrics/snapshot")
    assert value(samples, "offerd_agent_tasks", state="running") == snapshot["slave/tasks_running"] == 1
    assert value(samples, "offerd_agent_resource_capacity", resource="mem") == snapshot["slave/mem_total"] == 4096


def test_odd_names_come_back_whole(watched):
    samples = scrape(watched.master)
    assert value(samples, "offerd_master_role_limit", role=ODD_ROLE, resource="cpus") == 3
    assert value(samples, "offerd_master_framework_tasks", framework=ODD_NAME, state="running") == 1


def test_latencies_are_observed(watched):
    samples = scrape(watched.master) + scrape(watched.agent)
    for name in ("offerd_master_launch_latency_seconds", "offerd_agent_launch_latency_seconds"):
        assert value(samples, f"{name}_count") == value(samples, f"{name}_bucket", le="+Inf") == 2
    on_agent, on_master = (value(samples, f"offerd_{it}_launch_latency_seconds_sum") for it in ("agent", "master"))
    assert 0 < on_agent < on_master < 2 * 60
    for name in ("offerd_master_offer_latency_seconds", "offerd_master_offer_held_seconds"):
        assert value(samples, f"{name}_count") == value(samples, f"{name}_bucket", le="300.0") > 0


def test_a_bucket_includes_its_bound():
    histogram = Histogram()
    for seconds in (0, BUCKETS[0], BUCKETS[1], 1e6):
        histogram.observe(seconds)
    counts = [it.value for it in histogram.samples(Family("x", "histogram", "")) if it.suffix == "_bucket"]
    assert counts == [2, *[3] * (len(BUCKETS) - 1), 4]


def test_credentials_and_acls_hold(watched):
    assert watched.master.as_user(None).request("GET", "/metrics").status == 401
    samples = scrape(watched.master.as_user(GUEST))
    assert value(samples, "offerd_master_resource_used", resource="cpus") == 1
    assert not [it for it in samples if it.labels.keys() & {"role", "framework"}]


def test_a_family_of_many_pieces_has_one_head(watched):
    weights = {f"team/{number}": number + 1 for number in range(300)}
    watched.master.set_weights(weights)
    found = {it.labels["role"]: it.value for it in scrape(watched.master) if it.name == "offerd_master_role_weight"}
    assert weights.items() <= found.items()


@pytest.mark.parametrize("file", ["deploy/alerts.yml", "deploy/grafana.json", "docs/reference/metrics-and-logs.md"])
def test_what_a_file_names_is_exported(watched, file):
    text = (ROOT / file).read_text()
    if file.endswith(".json"):
        text = "\n".join(it["expr"] for panel in json.loads(text)["panels"] for it in panel.get("targets", ()))
    labels_of = {it.name: {*it.labels, "job", "instance"} for it in scrape(watched.master) + scrape(watched.agent)}
    labels_of[EXPIRY.name] = set(EXPIRY.labels)  # It needs TLS, so the tests of that scrape it.
    named = re.findall(r"(?:by \(([^)]*)\) \((?:\w+\()?)?\b((?:offerd|process)_\w+)(?:\{(\w+)=)?", text)
    assert named
    for grouped, name, selected in named:
        assert set(re.findall(r"\w+", f"{grouped} {selected}")) <= labels_of.get(name, labels_of.get(f"{name}_sum"))
