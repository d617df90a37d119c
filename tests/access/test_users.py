"""Users in the evaluator and in the master's core. `test_teams.py` has them on real daemons."""

import hmac
import json
import re

import msgspec
import pytest

from cli.test_docs import DOCS
from master.core import Agent, Core, Scheduler
from offerd.master import users
from offerd.model.access.acls import ACTIONS, parse_acls
from offerd.model.access.credentials import Credential
from offerd.model.access.evaluator import Evaluator
from offerd.model.access.privileges import require_granted, require_within
from offerd.model.access.rights import RIGHTS
from offerd.model.access.users import Login, User, UserKind
from offerd.model.errors import ConflictError, ForbiddenError, InvalidError
from offerd.wire.proto import mesos_pb2 as pb

from .people import ANY, NONE, only

SECRET = "s" * 66
ALICE = User("alice", roles=("ml", "lab/%"), run_as=("alice",), manages=("ml",))


def evaluator_of(*people, **acls):
    evaluator = Evaluator(parse_acls(json.dumps(acls)) if acls else None, {"old": Credential("old", "pw")}, "delegate")
    evaluator.load(map(Login, people))
    return evaluator


@pytest.mark.parametrize(
    ("action", "allowed", "refused"),
    [
        ("register_frameworks", ["ml", "lab/a", "lab/a/b"], ["*", "ml/a", "mlx", "lab", "web", None]),
        ("run_tasks", ["alice"], ["root", "", None]),
        ("update_quotas", ["ml/a", "ml/a/b"], ["ml", "mlx/a", "lab/a", None]),
        ("view_roles", ["*", "ml", "ml/a", "lab", "lab/a"], ["web", "mlx"]),
        ("teardown_frameworks", ["alice"], ["bob", ""]),
        ("reserve_resources", [], ["ml"]),
        ("view_tasks", [], ["alice"]),
        ("manage_users", [], [None]),
    ],
)
def test_the_rights_of_a_user(action, allowed, refused):
    permits = evaluator_of(ALICE).permits("alice")
    assert [name for name in (*allowed, *refused) if permits.allow(action, name)] == allowed
    assert not permits.allow_all(action)


def test_work_belongs_to_its_principal_and_not_to_its_account():
    permits = evaluator_of(ALICE).permits("alice")
    assert permits.allow("access_sandboxes", "nobody", owner="alice")
    assert not permits.allow("access_sandboxes", "alice", owner="bob")


def test_rights_name_only_actions_of_the_acls():
    assert all(rights.keys() <= set(ACTIONS) for rights in RIGHTS.values())


def test_the_reference_lists_every_action():
    table = (DOCS / "reference/security.md").read_text().partition("### Actions")[2].partition("\n## ")[0]
    listed = [name for row in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"\w+", row)]
    assert sorted(listed) == sorted(ACTIONS)


def test_acls_narrow_the_rights_of_a_user_and_never_widen_them():
    rules = {
        "register_frameworks": [{"principals": NONE, "roles": only("lab/%")}],
        "run_tasks": [{"principals": ANY, "users": ANY}],
    }
    permits = evaluator_of(ALICE, permissive=False, **rules).permits("alice")
    assert permits.allow("register_frameworks", "ml")
    assert not permits.allow("register_frameworks", "lab/a")
    assert not permits.allow("run_tasks", "root")


def test_a_principal_whom_acls_restrict_cannot_add_an_administrator():
    no_root = {"run_tasks": [{"principals": only("old"), "users": NONE}]}
    assert evaluator_of().permits("old").allow("manage_users")
    assert evaluator_of(**no_root).permits("other").allow("manage_users")
    assert not evaluator_of(**no_root).permits("old").allow("manage_users")
    named = {"manage_users": [{"principals": only("old"), "users": ANY}]}
    assert evaluator_of(**no_root, **named).permits("old").allow("manage_users")


def test_claims_carry_the_rights_and_the_acls_of_the_master_to_an_agent():
    master = evaluator_of(ALICE, access_sandboxes=[{"principals": only("old"), "users": NONE}])
    agent = evaluator_of(kill_nested_containers=[{"principals": ANY, "users": NONE}])
    old, alice = (agent.vouched(json.loads(json.dumps(master.permits(it).claims()))) for it in ("old", "alice"))
    assert not old.allow("access_sandboxes", "root")
    assert old.allow("wait_nested_containers", "root")
    assert alice.allow("access_sandboxes", "alice", "alice")
    assert not alice.allow("access_sandboxes", "alice", "bob")
    assert not alice.allow("kill_nested_containers", "alice", "alice")


def volume(path, mode="RW"):
    return {"volumes": [{"container_path": "/x", "host_path": path, "mode": mode}]}


def parameter(key, value):
    return {"docker": {"image": "i", "parameters": [{"key": key, "value": value}]}}


def disguised(path):
    source = {"type": "SANDBOX_PATH", "sandbox_path": {"path": ""}, "host_path": {"path": path}}
    return {"volumes": [{"container_path": "x", "mode": "RO", "source": source}]}


@pytest.mark.parametrize(
    ("container", "grant"),
    [
        (volume("/data"), {"host_paths": ("/data",)}),
        (volume("/data/", "RO"), {"host_paths": ("/data:ro",)}),
        (parameter("volume", "/data:/x:ro"), {"host_paths": ("/data:ro",)}),
        (parameter("device", "/dev/fuse:/dev/fuse"), {"devices": ("/dev/fuse",)}),
        (parameter("cap-add", "SYS_ADMIN"), {"privileged": True}),
        (parameter("not-known-yet", ""), {"privileged": True}),
        ({"docker": {"image": "i", "privileged": True}}, {"privileged": True}),
        ({"linux_info": {"effective_capabilities": {"capabilities": ["NET_RAW"]}}}, {"privileged": True}),
        ({"linux_info": {"seccomp": {"unconfined": True}}}, {"privileged": True}),
        (disguised("/etc"), {"host_paths": ("/etc:ro",)}),
    ],
)
def test_a_container_gets_only_what_was_granted(container, grant):
    container = pb.ContainerInfo(**container)
    with pytest.raises(ForbiddenError, match="offerd user set alice --"):
        require_granted(evaluator_of(ALICE).permits("alice"), container)
    require_granted(evaluator_of(msgspec.structs.replace(ALICE, **grant)).permits("alice"), container)
    require_granted(evaluator_of().permits("old"), container)
    with pytest.raises(ForbiddenError, match="this executor may not"):
        require_within(container, [pb.ContainerInfo(**volume("/other"))])
    require_within(container, [pb.ContainerInfo(), container])


@pytest.mark.parametrize(
    "container",
    [volume("/data"), volume("/data/a", "RO"), volume("/x/../data", "RO"), volume("../a")],
)
def test_a_grant_does_not_stretch(container):
    permits = evaluator_of(msgspec.structs.replace(ALICE, host_paths=("/data:ro",))).permits("alice")
    with pytest.raises(ForbiddenError):
        require_granted(permits, pb.ContainerInfo(**container))


@pytest.mark.parametrize("container", [volume("data"), parameter("volume", "cache:/x"), parameter("env", "A=b")])
def test_what_stays_within_the_account_needs_no_grant(container):
    require_granted(evaluator_of(ALICE).permits("alice"), pb.ContainerInfo(**container))


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "a:b"},
        {"name": "agent/a"},
        {"name": "root"},
        {"roles": ("a b",)},
        {"roles": ("a/%",)},
        {"manages": ("*",)},
        {"run_as": ("",)},
        {"host_paths": ("data",)},
        {"host_paths": ("/a/../b",)},
        {"kind": UserKind.VIEWER, "roles": ("a",)},
        {"kind": UserKind.AGENT},
    ],
)
def test_a_bad_user_is_refused(fields):
    core = Core()
    with pytest.raises(InvalidError):
        users.add_user(core.master, User(**{"name": "a"} | fields), SECRET)
    assert not core.master.evaluator.logins


def test_users_outlast_the_master_and_their_secrets_are_not_stored():
    core = Core(evaluator=evaluator_of())
    users.add_user(core.master, ALICE, SECRET)
    users.add_user(core.master, User("bob", v0=True), SECRET)
    for name in ("alice", "old"):
        with pytest.raises(ConflictError):
            users.add_user(core.master, User(name), SECRET)
    core.wait()
    core.master.evaluator.load([])
    core.restart()
    evaluator = core.master.evaluator
    assert evaluator.user("alice") == ALICE
    assert SECRET.encode() not in b"".join(core.master.store.load("users").values())
    assert [evaluator.authenticate("alice", it) for it in (SECRET.encode(), b"delegate", b"")] == [True, True, False]
    assert [evaluator.authenticate(it, b"delegate") for it in ("old", "nobody")] == [True, False]
    assert evaluator.cram_key("alice") is None
    assert hmac.digest(evaluator.cram_key("bob"), b"?", "md5") == hmac.digest(SECRET.encode(), b"?", "md5")
    users.revoke_user(core.master, "bob")
    assert not any(evaluator.authenticate("bob", it) for it in (SECRET.encode(), b""))
    assert evaluator.authenticate("bob", b"delegate") and not evaluator.permits("bob").allow("run_tasks", "bob")
    assert evaluator.cram_key("bob") is None
    assert not any(evaluator.permits("bob").allow(action, "bob", "bob") for action in ACTIONS)


def test_a_change_holds_at_once_for_subscribed_frameworks():
    core = Core()
    users.add_user(core.master, ALICE, SECRET)
    in_ml, in_lab = (Scheduler(core, principal="alice", user="alice", role=it) for it in ("ml", "lab/a"))
    users.change_user(core.master, User("alice", roles=("ml",), run_as=("svc",)))
    assert (in_ml.is_open, in_ml.framework.info.user) == (True, "svc")
    assert not in_lab.is_open
    assert "has only the roles ml" in in_lab.errors()[0]
    users.revoke_user(core.master, "alice")
    assert not in_ml.is_open
    assert "revoked" in in_ml.errors()[0]


def test_a_user_cannot_take_a_framework_that_a_new_master_does_not_know_yet():
    core = Core()
    for name in ("alice", "bob"):
        users.add_user(core.master, User(name), SECRET)
    Agent(core).returns()
    hers, admins = (Scheduler(core, principal=it, failover_timeout=60) for it in ("alice", "admin"))
    core.wait()
    core.restart()
    for victim in (hers, admins):
        assert "Not authorized" in Scheduler(core, principal="bob", id=victim.info.id).errors()[0]
        assert Scheduler(core, victim.info).is_open
    core.restart()
    core.wait(core.settings.agent_reregister_timeout + 1)
    assert not core.master.registry.framework_owners
