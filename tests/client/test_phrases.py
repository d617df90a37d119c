"""The words that receivers match. A peer of another release has its own copy of them, and so has the dashboard."""

from importlib.resources import files

import pytest

from offerd import FrameworkError
from offerd.model import phrases


def test_the_words_stay_as_peers_know_them():
    assert {it for name, it in vars(phrases).items() if name.isupper()} == {
        "'force' flag",
        "Cannot read a directory.",
        "Failed to launch container",
        "Framework failed over",
        "Framework has been removed",
        "Invalid request",
        "No endpoint at",
        "There is no task",
        "This port speaks TLS",
        "leads out of its sandbox.",
    }


@pytest.mark.parametrize(("module", "words"), [("log.js", phrases.IS_DIRECTORY), ("usage-task.js", phrases.NO_TASK)])
def test_the_dashboard_matches_the_same_words(module, words):
    assert f'("{words}")' in (files("offerd") / "web" / module).read_text()


def test_a_frameworks_name_does_not_make_it_removed():
    message = f"The master ended framework {phrases.FRAMEWORK_REMOVED!r}"
    assert not FrameworkError(message, phrases.FAILED_OVER).is_removed
    assert FrameworkError(message, phrases.FRAMEWORK_REMOVED).is_removed
