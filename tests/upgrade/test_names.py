"""What a program that follows the manual of 0.1.0 imports is still there."""

import importlib

import pytest

RECORDS = """AgentDetail AgentRecord FrameworkDetail FrameworkRecord Machine Maintenance Page Quota Reservation
    RoleRecord StatusRecord TaskDetail TaskRecord Volume"""
NAMES = {
    "offerd": f"""{RECORDS} Agent AmbiguousError Assignment Check ClusterExecutor Command ConflictError Constraint
        Downtime Executor Failure ForbiddenError FrameworkError HealthCheck InvalidError InverseOffer Job Message
        NotFoundError Offer OfferdError OperationResult Operator Portion Prefer Request Sandboxes Scheduler Slot Task
        UnavailableError UnsupportedError WorkerLostError find_agent find_framework find_task""",
    "offerd.allocator": "Policy Standing",
    "offerd.client.cluster_events": """AgentAdded AgentRemoved FrameworkAdded FrameworkRemoved FrameworkUpdated
        Subscribed TaskAdded TaskUpdated""",
    "offerd.client.records": f"{RECORDS} ContainerId Label",
    "offerd.simulator.clock": "Process Timeline",
    "offerd.simulator.network": "Network VirtualMailer VirtualStream",
    "offerd.simulator.store": "Disk VirtualStore",
    "offerd.testing": "Cluster",
    "offerd.wire.proto.master_pb2": "Call",
    "offerd.wire.proto.mesos_pb2": "TaskInfo",
}


@pytest.mark.parametrize("module", NAMES)
def test_the_module_has_its_names(module):
    assert not [name for name in NAMES[module].split() if not hasattr(importlib.import_module(module), name)]
