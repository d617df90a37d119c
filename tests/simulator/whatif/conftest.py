import gc
import json

import pytest
import structlog

from offerd.cli import main


class Simulator:
    """Runs `offerd simulate` in this process, in a folder of its own."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys

    def run(self, scenario, *arguments):
        if scenario is not None:
            (self.folder / "s.toml").write_bytes(scenario.encode() if isinstance(scenario, str) else scenario)
        status = main(["simulate", *["s.toml"] * (scenario is not None), *map(str, arguments)])
        return status, *self._capsys.readouterr()

    def report(self, scenario, *arguments):
        status, output, errors = self.run(scenario, "--json", *arguments)
        assert status == 0, errors
        return json.loads(output)

    def __call__(self, scenario, *arguments):
        [result] = self.report(scenario, *arguments)["policies"]
        return result

    def error(self, scenario, *arguments):
        status, output, errors = self.run(scenario, *arguments)
        assert (status, output, errors.count("\n")) == (7, "", 1), errors
        return errors


@pytest.fixture
def simulate(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OFFERD_MASTER", "127.0.0.1:0")
    thresholds, logging = gc.get_threshold(), structlog.get_config()
    yield Simulator(tmp_path, capsys)
    gc.set_threshold(*thresholds)
    structlog.configure(**logging)
