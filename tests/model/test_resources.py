import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offerd.allocator.state.volumes import Volumes
from offerd.model.errors import InvalidError
from offerd.model.legacy_json import resources_json
from offerd.model.resources.algebra import NOTHING, Resources, ShortfallError
from offerd.model.resources.decoding import from_encoded, from_messages
from offerd.model.resources.encoding import Format, encode_resources, to_messages
from offerd.model.resources.kinds import CPUS, PORTS
from offerd.model.resources.ranges import Ranges
from offerd.model.resources.text_forms import parse_attributes, parse_resources, parse_weights
from offerd.wire.proto import mesos_pb2 as pb

numbers = st.frozensets(st.integers(0, 40))
DB = {"type": "DYNAMIC", "role": "db"}


def ranges(members):
    return Ranges.of((number, number) for number in members)


def scalar(name, value, **fields):
    return pb.Resource(name=name, type="SCALAR", scalar={"value": value}, **fields)


def volume(size, path="data", **fields):
    disk = {"persistence": {"id": "v"}, "volume": {"container_path": path, "mode": "RW"}}
    return scalar("disk", size, reservations=[DB], disk=disk, **fields)


@settings(derandomize=True, max_examples=300)
@given(numbers, numbers)
def test_ranges_behave_as_sets(one, other):
    assert ranges(one) | ranges(other) == ranges(one | other)
    assert ranges(one) - ranges(other) == ranges(one - other)
    assert ranges(one) & ranges(other) == ranges(one & other)
    assert (ranges(one) <= ranges(other)) == (one <= other)
    assert (list(ranges(one)), ranges(one).size) == (sorted(one), len(one))
    assert list(ranges(one).lowest(len(other))) == sorted(one)[: len(other)]


@settings(derandomize=True, max_examples=200)
@given(st.lists(numbers, max_size=5))
def test_sum_of_many_is_their_union_and_notices_overlaps(parts):
    held = [Resources.of([(CPUS, 1), (PORTS, ranges(part))]) for part in parts]
    union = frozenset().union(*parts)
    assert Resources.sum(held) == Resources.of([(CPUS, len(parts)), (PORTS, ranges(union))])
    if len(union) == sum(map(len, parts)):
        assert Resources.disjoint_sum(held) == Resources.sum(held)
    else:
        with pytest.raises(ShortfallError):
            Resources.disjoint_sum(held)


def test_subtraction_is_exact_and_never_clamps():
    offered = parse_resources("cpus:0.3;ports:[1-9];bugs:{a,b}")
    rest = offered - from_messages([scalar("cpus", 0.1 + 0.2)]) - parse_resources("ports:[3-4];bugs:{a}")
    assert rest == parse_resources("ports:[1-2,5-9];bugs:{b}")
    for too_much in ("cpus:0.301", "ports:[9-10]", "bugs:{c}", "cpus(web):0.1", "mem:1"):
        assert parse_resources(too_much) not in offered
        with pytest.raises(ShortfallError):
            offered - parse_resources(too_much)
    assert offered - parse_resources(repr(offered)) == NOTHING


@pytest.mark.parametrize("form", Format)
def test_every_format_reads_back(form):
    refined = scalar("mem", 5, reservations=[{"type": "STATIC", "role": "a"}, {"type": "DYNAMIC", "role": "a/b"}])
    mine = scalar("cpus", 1, reservations=[DB | {"principal": "p", "labels": {"labels": [{"key": "k"}]}}])
    resources = parse_resources("cpus:2;cpus(web):1;ports:[1-2,9-9];x:{a}") + from_messages([refined, mine, volume(3)])
    assert from_encoded(encode_resources(resources, "web", form)) == resources


def test_flat_format_lists_reserved_first_and_always_has_a_role():
    listed = to_messages(parse_resources("cpus:14;cpus(web):2"), form=Format.FLAT)
    assert listed == [scalar("cpus", 2, role="web"), scalar("cpus", 14, role="*")]


def test_volume_is_used_whole_wherever_it_is_mounted():
    held = from_messages([volume(10)])
    assert from_messages([volume(5)]) not in held
    elsewhere = from_messages([volume(10, path="other")])
    assert elsewhere == held
    assert to_messages(elsewhere) == [volume(10, path="other")]
    (index := Volumes()).replace(NOTHING, held)
    assert to_messages(index.as_created(elsewhere)) == [volume(10)]


def test_shared_volume_counts_once():
    twice = from_messages([volume(10, shared={})] * 2)
    assert twice.quantities == {"disk": 10_000}
    assert len(to_messages(twice)) == 2


def test_order_of_labels_does_not_matter():
    def labelled(*keys):
        return from_messages(
            [scalar("cpus", 1, reservations=[DB | {"labels": {"labels": [{"key": k} for k in keys]}}])]
        )

    assert labelled("a", "b") == labelled("b", "a") != labelled("a")


@pytest.mark.parametrize(
    "resource",
    [
        scalar("", 1),
        scalar("cpus", -1),
        scalar("cpus", float("nan")),
        scalar("cpus", 1e300),
        scalar("cpus", 1e-9),
        scalar("gpus", 0.5),
        scalar("cpus", 1, ranges={}),
        scalar("cpus", 1, role="a b"),
        scalar("cpus", 1, reservation={}),
        scalar("cpus", 1, role="web", reservations=[DB]),
        scalar("cpus", 1, reservations=[DB, DB]),
        scalar("cpus", 1, reservations=[DB], revocable={}),
        scalar("cpus", 1, shared={}),
        scalar("disk", 1, disk={}),
        pb.Resource(name="ports", type="RANGES", ranges={"range": [{"begin": 5, "end": 9}, {"begin": 1, "end": 5}]}),
        pb.Resource(name="x", type="SET", set={"item": ["a", "a"]}),
    ],
)
def test_invalid_resource(resource):
    with pytest.raises(InvalidError):
        from_messages([resource])


@pytest.mark.parametrize(
    "text",
    [
        "cpus:14;cpus(web):2;ports:[1-2,5-6]",
        " cpus : 14 ; cpus( web ):2;; ports:[5-6, 1-2];",
        "cpus:14\r\n\r\ncpus(web):2;\r\nports:[1-2,\r\n5-6]\r\n",
        '[{"name":"cpus","type":"SCALAR","scalar":{"value":14}},'
        '{"name":"cpus","type":"SCALAR","scalar":{"value":2},"role":"web"},'
        '{"name":"ports","type":"RANGES","ranges":{"range":[{"begin":1,"end":2},{"begin":5,"end":6}]}}]',
    ],
)
def test_forms_of_the_resources_flag(text):
    assert repr(parse_resources(text)) == "cpus(web):2; cpus:14; ports:[1-2, 5-6]"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cpus:2;mem", "'mem' is not a name and a value"),
        ("cpus:2,mem:4", "between items"),
        ("mem:2GB", "megabytes"),
        ("cpus:-1", "not negative"),
        ("cpus(web:1", "parentheses"),
        ("ports:[9-1]", "low to high"),
        ("ports:[1-2", "brackets"),
        ("ports:80", "RANGES"),
        ("CPUS:1", "case-sensitive"),
        ("[{", "JSON"),
    ],
)
def test_bad_resources_flag_names_its_cause(text, cause):
    with pytest.raises(InvalidError, match=cause):
        parse_resources(text)


def test_attributes_are_typed():
    rack, level, keys, url = parse_attributes("rack:r1;level:10;keys:[1-5];url:http://a:1")
    assert (rack.text.value, level.scalar.value, keys.ranges.range[0].end) == ("r1", 10, 5)
    assert url.text.value == "http://a:1"


def test_weights():
    assert parse_weights("a=1, b/c=2.5\r\n") == {"a": 1, "b/c": 2.5}
    for bad in ("a", "a=0", "a=-1", "a=nan", "a b=1"):
        with pytest.raises(InvalidError):
            parse_weights(bad)


def test_legacy_json_sums_by_name():
    summed = resources_json(parse_resources("cpus:1.5;cpus(web):1;ports:[1-2];ports(web):[3-4,9-9];bugs:{b,a}"))
    assert summed == {"cpus": 2.5, "gpus": 0, "mem": 0, "disk": 0, "ports": "[1-4, 9-9]", "bugs": "{a, b}"}
