import pytest

# Cases that need what offerd does not support yet, by feature: a file, or one case in it.
NOT_SUPPORTED = {
    "authentication and ACLs": ["test_security"],
    "maintenance and draining": [
        "test_maintenance",
        "test_recovery::test_quota_weights_and_schedule_survive_a_master_restart",
    ],
    "the operator event stream": ["test_operator_api::test_event_stream_follows_a_task"],
}


@pytest.fixture(autouse=True)
def skip_what_offerd_does_not_support(request):
    names = {request.path.stem, f"{request.path.stem}::{request.node.originalname}"}
    for feature, cases in NOT_SUPPORTED.items():
        if names.intersection(cases) and not request.config.getoption("mesos"):
            pytest.skip(f"not supported yet: {feature}")
