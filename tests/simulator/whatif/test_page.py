import resource

import pytest

from simulator.whatif.scenarios import toml, work


@pytest.mark.parametrize("earlier", [None, "an earlier report"])
def test_a_failed_write_leaves_no_part_of_the_page(simulate, earlier):
    (simulate.folder / "s.toml").write_text(toml("cpus:1", work()))
    if earlier:
        (simulate.folder / "r.html").write_text(earlier)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        status, _, errors = simulate.run(None, "s.toml", "--html", "r.html")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status and "Cannot write r.html: File too large." in errors
    left = {file.name: file.read_text() for file in simulate.folder.iterdir() if file.name != "s.toml"}
    assert left == ({"r.html": earlier} if earlier else {})
