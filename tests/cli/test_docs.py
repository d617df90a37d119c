"""Runs the examples in the docs, one section to a test. In expected output, `...` stands for any text."""

import doctest
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cluster import OFFERD
from harness.waiting import TIMEOUT, eventually
from offerd import JobDefinition, ServiceDefinition

DOCS = Path(__file__).parents[2] / "docs"
SECTIONS = {
    f"{page}: {section.splitlines()[0]}": section
    for page in ("running-jobs", "running-agents", "roles-and-quota", "pytorch-and-mpi")
    for section in (DOCS / f"guides/{page}.md").read_text().split("\n## ")
    if "```console" in section
}
KEPT_WORK_GUIDES = ("queueing-jobs", "services", "schedules", "marathon-and-chronos")
PRELUDE = f'offerd() {{ exec {shlex.join(OFFERD)} "$@"; }}; '
ONLY_READS = ("offerd roles", "offerd why", "offerd ps")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def matches(expected, output):
    return doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)


def check(terminal, line, expected):
    def start(line):
        return terminal.start(
            "-c", PRELUDE + line, program=["sh"], cwd=terminal.scratch, stderr=subprocess.STDOUT, text=True
        )

    def has_expected_output():
        outputs.append(start(line).communicate(timeout=TIMEOUT)[0])
        return matches(expected, outputs[-1])

    outputs = []
    if line.startswith("offerd local"):
        terminal.start_local(*shlex.split(line)[2:-1])
    elif line.endswith("&"):
        process = start(line.removesuffix("&"))
        assert not expected or matches(expected, process.stdout.readline())
    elif line.startswith(ONLY_READS):  # Jobs in the background take a moment to settle.
        eventually(has_expected_output, 2 * TIMEOUT, lambda: f"{line}\n{outputs[-1]}")
    else:
        assert has_expected_output(), f"{line}\n{outputs[-1]}"


def check_section(terminal, section):
    for block in blocks(section, "console"):
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            check(terminal, *step.split("\n", 1))
    if "```python" in section:
        check_programs(terminal, section)


@pytest.mark.parametrize("section", SECTIONS)
def test_console_examples(terminal, section):
    check_section(terminal, SECTIONS[section])


def test_the_tutorial(terminal):
    """Its sections share one cluster."""
    for section in (DOCS / "tutorial.md").read_text().split("\n## "):
        check_section(terminal, section)


@pytest.mark.parametrize("page", ["../README.md", *(f"guides/{it}.md" for it in KEPT_WORK_GUIDES)])
def test_pages_on_the_jobs_framework(terminal, jobs_cluster, page):
    """They share a cluster, whose tasks' ports no other test uses."""
    terminal.use(jobs_cluster.address)
    check_page(terminal, (DOCS / page).read_text().replace("$ offerd local &\n", ""))


def check_page(terminal, text):
    for name, content in re.findall(r"^```\w+ title=(\S+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        (terminal.scratch / name).parent.mkdir(exist_ok=True)
        (terminal.scratch / name).write_text(content)
    check_section(terminal, text)


def test_the_reference_names_every_setting():
    named = set(re.findall(r"`(\w+)", (DOCS / "reference/jobs.md").read_text()))
    assert {*JobDefinition.__struct_fields__, *ServiceDefinition.__struct_fields__} <= named


def test_python_examples(terminal):
    terminal.start_local("--resources", "cpus:4;mem:4G")
    assert terminal.start("run", "--name=web", "sh", "-c", "echo up; sleep 100").stdout.readline() == b"up\n"
    check_programs(terminal, (DOCS / "reference/operator-client.md").read_text())


def check_programs(terminal, text):
    """Each prints what the block after it shows."""
    for program, expected in zip(blocks(text, "python"), blocks(text, "text"), strict=True):
        done = terminal.run("-c", program, program=[sys.executable], cwd=terminal.scratch)
        assert matches(expected, done.stdout), done.stdout + done.stderr
