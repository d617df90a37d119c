"""Runs transcripts: text files that give commands to a core on virtual time, and show what its peers then see.

    # Lines that begin with `#` are comments, and so is the rest of a command's line after `#`.
    launch t1 cpus=2
    advance 30
    ----
    master <- UPDATE t1 TASK_RUNNING

Blocks are separated by an empty line. Each has commands, then `----`, then the expected output, which may be empty.
The command `launch t1 cpus=2` calls `driver.launch("t1", cpus="2")`, and a hyphen in a name stands for an underscore.
After each command, `driver.observe()` gives the lines that peers have seen since it was last called.

`REWRITE_TRANSCRIPTS=1 pytest` replaces the expected output with the actual output. Read the diff before you commit it.
"""

import difflib
import os
import shlex

import pytest

_DIVIDER = "----"


def each_transcript(folder):
    """A decorator that runs a test once for each `*.txt` in the folder, whose path it is given as `transcript`."""
    paths = sorted(folder.glob("*.txt"))
    assert paths, f"{folder} has no transcripts"
    return pytest.mark.parametrize("transcript", paths, ids=lambda path: path.stem)


def check_transcript(path, driver):
    expected = path.read_text()
    actual = "\n\n".join(_run_block(path, block, driver) for block in expected.strip().split("\n\n")) + "\n"
    if os.environ.get("REWRITE_TRANSCRIPTS"):
        path.write_text(actual)
    elif actual != expected:
        diff = difflib.unified_diff(expected.splitlines(), actual.splitlines(), str(path), "actual", n=8, lineterm="")
        pytest.fail("\n".join(diff) or f"{path} must end with one newline", pytrace=False)


def _run_block(path, block, driver):
    """Run the block's commands, and return the block with their actual output."""
    lines = block.split("\n")
    if _DIVIDER not in lines:
        assert all(line.startswith("#") for line in lines), f"{path}: this block lacks its {_DIVIDER}:\n{block}"
        return block
    commands, output = lines[: lines.index(_DIVIDER)], []
    for words in filter(None, (shlex.split(line, comments=True) for line in commands)):
        name, *arguments = words
        options = dict(word.split("=", 1) for word in arguments if "=" in word)
        run = getattr(driver, name.replace("-", "_"))
        run(*(word for word in arguments if "=" not in word), **{k.replace("-", "_"): v for k, v in options.items()})
        output += driver.observe()
    return "\n".join([*commands, _DIVIDER, *output])
