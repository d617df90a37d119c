import random

import pytest

from offerd.model.resources import algebra
from offerd.model.resources.algebra import Draft, ShortfallError
from offerd.model.resources.text_forms import parse_resources


@pytest.mark.parametrize("seed", range(20))
def test_a_draft_changes_as_resources_do_and_never_what_it_has_given_out(seed, monkeypatch):
    monkeypatch.setattr(algebra, "LONG", 3)
    monkeypatch.setattr(algebra, "FEW_CHANGES", 1 + seed % 3)
    seeded, items = random.Random(seed), ",".join(f"s{it}" for it in range(40))
    plain = parse_resources(f"cpus:40;ports:[0-99];slots:{{{items}}}")
    draft, given_out, held = Draft(plain), [(plain, repr(plain))], []
    for _ in range(80):
        port = seeded.randrange(100)
        taken = parse_resources(f"cpus:1;ports:[{port}-{port + seeded.randrange(3)}];slots:{{s{seeded.randrange(40)}}}")
        if taken not in plain:
            with pytest.raises(ShortfallError):
                draft.change(taken)
            continue
        added = held.pop() if held and seeded.random() < 0.3 else algebra.NOTHING
        draft.change(taken, added)
        plain = plain - taken + added
        held.append(taken)
        if seeded.random() < 0.2:
            assert draft.part(plain.kinds()) == plain
            given_out.append((draft.resources(), repr(draft.resources())))
    assert {draft.resources()} == {plain}
    assert all(repr(it) == shown for it, shown in given_out)
