import pytest

# Cases that need what offerd does not support yet, by feature: a file, or one case in it.
NOT_SUPPORTED = {}


@pytest.fixture(autouse=True)
def skip_what_offerd_does_not_support(request):
    names = {request.path.stem, f"{request.path.stem}::{request.node.originalname}"}
    for feature, cases in NOT_SUPPORTED.items():
        if names.intersection(cases) and not request.config.getoption("mesos"):
            pytest.skip(f"not supported yet: {feature}")
