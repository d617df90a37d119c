"""Docker's parameters, privileges and namespaces, with the real runc."""

import dataclasses
import json
import os
import shutil
import signal
import stat

import pytest

from harness import messages as m
from offerd.agent.host import HostError
from offerd.runtime.launch.container_info import check_supported
from offerd.runtime.launch.privileges import check_permission
from offerd.runtime.launch.runc_plans import INIT_PROGRAMS
from offerd.wire.proto import mesos_pb2 as pb

from . import registry as registries
from .machine import needs_root, shell
from .test_agent import sandbox, task
from .test_images import docker, mesos, nothing_is_left

NOBODY = 65534
FIELD = "awk '/^{}:/ {{print $2}}' /proc/self/status"
CHOWN, NET_ADMIN, NET_BIND_SERVICE = 1 << 0, 1 << 12, 1 << 10


@pytest.fixture(scope="module")
def images(base_image, tmp_path_factory):
    with registries.serving(tmp_path_factory.mktemp("registry"), base_image) as registry:
        yield {
            "plain": registry.push("plain"),
            "app": registry.push("app", "user=app", "stopsignal=SIGQUIT", "volume=/var/app", "cmd=unused"),
        }


def given(image, *parameters, **fields):
    pairs = [dict(zip(("key", "value"), it.split("=", 1), strict=True)) for it in parameters]
    return docker(image, parameters=pairs, **fields)


def vouched(command):
    return dataclasses.replace(command, may_run_as_root=True)


def terminate(machine, key):
    machine.until(lambda: machine.reports[key].pid and machine.read(key))
    machine.host.signal(key, signal.SIGTERM)


def mask(machine, name, container, **options):
    return int(machine.run(shell(FIELD.format(name), container=container), **options), 16)


@pytest.mark.parametrize(
    ("parameter", "cause"),
    [
        ("cpuset-cpus=0", "does not support container.docker.parameters (cpuset-cpus)"),
        ("tty=true", "(tty): offerd supports only false"),
        ("shm-size=lots", "(shm-size): expected a size"),
        ("ulimit=nofile=9:8", "above the hard"),
        ("ulimit=files=9", "such as nofile"),
        ("tmpfs=/run:bind", "(tmpfs)"),
        ("volume=/a:/b:rshared", "(volume)"),
        ("stop-signal=SIGNONE", "not a signal"),
        ("security-opt=seccomp=/tmp/mine.json", "(security-opt)"),
        ("workdir=app", "absolute"),
    ],
)
def test_bad_parameter_is_refused_by_name(parameter, cause):
    with pytest.raises(HostError) as raised:
        check_supported(pb.ContainerInfo(**given("image", parameter)), has_terminal=False)
    assert cause in str(raised.value)


def test_parameters_shape_the_process_and_its_files(machine, images):
    parameters = ["env=A=1=2", "user=app:7", "group-add=9", "workdir=/made", "ulimit=nofile=100:200", "shm-size=3m"]
    parameters += ["tmpfs=/run:size=2m,mode=1777", "read-only=true", "log-driver=syslog", "log-opt=tag=x", "label=a=b"]
    script = """echo $A $(id -u) $(id -G) $PWD $(ulimit -Sn) $(ulimit -Hn) \
        $(df -m /dev/shm /run | awk 'NR>1 {print $2}')
        touch /run/a /var/app/a $MESOS_SANDBOX/a && touch /etc/a 2>&1; echo $MESOS_CONTAINER_NAME"""
    machine.ended(key := machine.launch(shell(script, {"A": "0"}, given(images["app"], *parameters))))
    expected = ["1=2 1234 7 9 /made 100 200 3 2", "touch: /etc/a: Read-only file system", f"mesos-{key}"]
    assert machine.read(key).splitlines() == expected
    entered = shell("", container=given(images["app"], "entrypoint=/bin/echo"), shell=False, arguments=["hello"])
    assert machine.run(entered) == "hello\n"
    assert "no user 'ghost'" in machine.refusal(shell("true", container=given(images["app"], "user=ghost")))
    assert nothing_is_left(machine)


def test_docker_container_has_its_images_user_if_the_framework_may_be_root(machine, images, public):
    def user_in(container, prepare=lambda it: it, **options):
        return int(machine.run(prepare(shell("touch $MESOS_SANDBOX/a; id -u", container=container)), **options))

    app, with_host_path = docker(images["app"]), given(images["plain"], f"volume={public}:/host")
    assert [user_in(app), user_in(mesos(images["app"]))] == [1234, 0]
    assert [user_in(it, vouched, user="nobody") for it in (app, with_host_path)] == [1234, NOBODY]
    machine.ended(key := machine.launch(shell("id -u", container=docker(images["plain"])), user="nobody"))
    assert int(machine.read(key)) == NOBODY
    assert "its framework may not run as root" in machine.read(key, "stderr")
    assert "another user" in machine.refusal(shell("true", container=given(images["app"], "user=0")), user="nobody")


def test_root_chooses_its_capabilities_devices_and_filter(machine, images, public):
    image = images["plain"]
    chosen = given(image, "cap-drop=ALL", "cap-add=net_admin", "cap-add=CAP_CHOWN")
    assert mask(machine, "CapEff", chosen) == CHOWN | NET_ADMIN
    filters = [docker(image), given(image, "security-opt=seccomp:unconfined")]
    assert [mask(machine, "Seccomp", it) for it in filters] == [2, 0]
    script = "mount -t tmpfs none /etc && test -c /dev/kmsg && echo mounted"
    assert machine.run(shell(script, container=docker(image, privileged=True))) == "mounted\n"
    os.mknod(public / "zero", stat.S_IFCHR | 0o666, os.makedev(1, 5))
    with_device = given(image, f"device={public}/zero:/dev/mine:r")
    assert machine.run(shell("head -c3 /dev/mine | wc -c", container=with_device)) == "3\n"


def test_other_user_gets_no_more_without_the_operators_leave(machine, start, images):
    image = images["plain"]
    wishes = "privileged=true", "cap-add=NET_ADMIN", "device=/dev/kmsg", "pid=host", "ipc=host", "ulimit=rtprio=100"
    for parameter in wishes:
        command = vouched(shell("true", container=given(image, parameter)))
        assert "--allow_privileged" in machine.refusal(command, user="nobody")
        with pytest.raises(HostError, match="--allow_privileged"):
            check_permission(machine.host._settings, command.container)
    ambient = {"linux_info": {"effective_capabilities": {"capabilities": ["NET_BIND_SERVICE"]}}}
    assert "--bounding_capabilities" in machine.refusal(shell("true", container=ambient), user="nobody")
    unconfined = mesos(image, container={"linux_info": {"seccomp": {"unconfined": True}}})
    assert "--allow_privileged" in machine.refusal(shell("true", container=unconfined), user="nobody")
    assert mask(machine, "NoNewPrivs", {"linux_info": {"bounding_capabilities": {}}}, user="nobody") == 1
    lenient = start(bounding_capabilities=json.dumps({"capabilities": ["NET_BIND_SERVICE"]}))
    assert mask(lenient, "CapEff", ambient, user="nobody") == NET_BIND_SERVICE
    assert mask(lenient, "CapEff", None) == NET_BIND_SERVICE
    beyond = {"linux_info": {"effective_capabilities": {"capabilities": ["CHOWN"]}}}
    assert "lack CHOWN" in lenient.refusal(shell("true", container=beyond))


def test_container_sees_its_own_limits_whatever_the_isolation(start, images):
    (machine := start(isolation="posix/cpu,posix/mem")).require("memory", "pids")
    script = "cd /sys/fs/cgroup; cat memory.max pids.max memory/memory.limit_in_bytes pids/pids.max 2>/dev/null; true"
    limits = machine.run(shell(script, container=given(images["plain"], "pids-limit=50")), mem=64)
    assert limits.split() == [str(64 << 20), "50"]


def test_named_volume_starts_from_the_image_and_is_its_users_alone(machine, images):
    named = given(images["plain"], "volume=data:/etc")
    assert machine.run(shell("cat /etc/release; echo kept >/etc/release", container=named)) == "inside\n"
    source = {"type": "DOCKER_VOLUME", "docker_volume": {"name": "data", "driver": "local"}}
    without_image = {"volumes": [{"container_path": "data", "mode": "RO", "source": source}]}
    assert machine.run(shell("cat data/release", container=without_image)) == "kept\n"
    assert machine.run(shell("cat /etc/release; touch /etc/a", container=named), user="nobody") == "inside\n"
    assert "not the name" in machine.refusal(shell("true", container=given(images["plain"], "volume=..:/a")))


def test_no_mount_point_is_made_in_a_host_path_with_more_than_the_users_rights(machine, images, public):
    (closed := public / "closed").mkdir()
    inside = given(images["plain"], f"volume={closed}:/data", "tmpfs=/data/new")
    assert "cannot make '/data/new'" in machine.refusal(shell("true", container=inside), user="nobody")
    for target in ("/dev", "/sys", "/etc"):
        command = shell("true", container=given(images["plain"], f"volume={closed}:{target}"))
        machine.ended(machine.launch(command, user="nobody"))
    assert not any(closed.iterdir())


def test_fetched_file_can_be_mounted_and_run(machine, images, public):
    (public / "app.conf").write_text("echo fetched\n")
    volume = {"host_path": "./app.conf", "container_path": "/etc/app.conf", "mode": "RO"}
    uris = [{"value": str(public / "app.conf"), "executable": True}]
    in_image = mesos(images["plain"], container={"volumes": [volume]})
    assert machine.run(shell("/etc/app.conf", container=in_image, uris=uris, shell=False)) == "fetched\n"
    on_host = {"volumes": [volume | {"container_path": "copy"}]}
    assert machine.run(shell("./copy", container=on_host, uris=uris, shell=False)) == "fetched\n"


def test_script_without_a_first_line_is_found_in_the_path(machine, images, public):
    for name, mode in (("data", 0o644), ("bin", 0o755)):
        (public / name).mkdir()
        (public / name / "job").write_text(f"echo {name} $1\n")
        (public / name / "job").chmod(mode)
    volumes = {"volumes": [{"host_path": str(public), "container_path": "/opt", "mode": "RO"}]}
    for container, arguments in ((mesos(images["plain"]), ["job", "a"]), (docker(images["plain"]), ["a"])):
        command = shell("job", {"PATH": "/opt/data:/opt/bin"}, container | volumes, shell=False, arguments=arguments)
        assert machine.run(command) == "bin a\n"


@needs_root
def test_read_only_volume_has_the_mounts_below_it(machine):
    container = {"volumes": [{"host_path": "/dev", "container_path": "dev", "mode": "RO"}]}
    script = "test -e dev/pts/ptmx && touch dev/shm 2>&1; true"
    assert "Read-only file system" in machine.run(shell(script, container=container))


def test_docker_container_is_stopped_by_its_images_signal(machine, images):
    key = machine.launch(shell("trap 'exit 7' QUIT; echo up; sleep 100 & wait", container=docker(images["app"])))
    terminate(machine, key)
    assert machine.ended(key).status == 7 << 8


@pytest.mark.skipif(not any(map(shutil.which, INIT_PROGRAMS)), reason="needs tini")
def test_init_is_process_1_and_passes_signals_on(machine, images):
    key = machine.launch(shell("echo $$; exec sleep 100", container=given(images["plain"], "init=true")))
    assert machine.line(key) != "1"
    terminate(machine, key)
    assert machine.ended(key).status == 128 + signal.SIGTERM << 8


@pytest.mark.parametrize("kind", ["cgroups", "posix", "image"])
def test_whole_tree_gets_sigterm_and_the_grace_period(start, request, kind):
    machine = start(**{"launcher": "posix"} if kind == "posix" else {})
    container = mesos(request.getfixturevalue("images")["plain"]) if kind == "image" else None
    # The child says "up": a signal that came before it had dropped the trap would leave it running.
    app = "trap 'sleep 0.2; echo tidy; exit' TERM; (echo up; exec sleep 100) & wait"
    key = machine.launch(shell('setsid sh -c "$APP" & wait; true', {"APP": app}, container))
    terminate(machine, key)
    assert (machine.ended(key).status, machine.read(key)) == (signal.SIGTERM, "up\ntidy\n")


def test_tasks_of_a_group_share_its_ipc_namespace_and_shm(machine, images):
    pod, shared = machine.open(), {"linux_info": {"ipc_mode": "SHARE_PARENT"}}
    of_executor = pb.ContainerInfo(type="MESOS", linux_info={"ipc_mode": "PRIVATE", "shm_size": 5})

    def member(script, container):
        return dataclasses.replace(shell(script, container=container), parent_container=of_executor)

    keeper = machine.launch("sleep 100", parent=pod)
    show = "readlink /proc/self/ns/ipc; df -m /dev/shm | awk 'NR>1 {print $2}'"
    written = machine.run(member(f"({show}) | tee /dev/shm/note", mesos(images["plain"], container=shared)), parent=pod)
    assert machine.run(member(f"cat /dev/shm/note; {show}", shared), parent=pod) == written * 2
    assert written.split()[1] == "5"
    assert written.split()[0] != os.readlink("/proc/self/ns/ipc")  # noqa: PTH115
    machine.kill(keeper)
    machine.until(lambda: nothing_is_left(machine))


def test_image_nested_in_a_process_leaves_no_cgroup(machine, images):
    parent = machine.launch("sleep 100")
    machine.run(shell("true", container=mesos(images["plain"])), parent=parent)
    machine.kill(parent)
    assert nothing_is_left(machine)


def test_isolators_confine_a_task_without_an_image(start, images, public):
    refused = {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "includes": {}, "args": []}
    (public / "p.json").write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [refused]}))
    isolation = "namespaces/pid,namespaces/ipc,cgroups/devices,linux/nnp,linux/seccomp"
    machine = start(isolation=isolation, seccomp_config_dir=public, seccomp_profile_name="p.json")
    script = f"""echo $$ $(id -u) $({FIELD.format("NoNewPrivs")}) $(test "$PWD" = "$MESOS_SANDBOX" && echo here) \
        $(mkdir a || echo filtered); sleep 100"""
    key = machine.launch(script, user="nobody")
    assert machine.line(key) == f"1 {NOBODY} 1 here filtered"
    machine.until(lambda: machine.reports[key].pid)
    check = machine.inside(key, shell("test -f stdout && grep -q NoNewPrivs /proc/1/cmdline"))
    assert machine.ended(check).status == 0
    assert "Operation not permitted" in machine.run("(: </dev/kmsg) 2>&1 || true")


def test_task_may_ask_for_a_directory_and_its_users_variables(machine, public):
    variables = {"OFFERD_WORKDIR": str(public), "OFFERD_SET_USER": "1", "LOGNAME": "mine"}
    shown = machine.run(shell('echo "$PWD $LOGNAME"; test "$USER" = $(id -un) -a -n "$HOME"', variables))
    assert shown == f"{public} mine\n"


def test_docker_container_has_its_images_user_only_where_the_acls_allow_root(cluster, images):
    rules = [{"principals": {"values": ["ops"]}, "users": {"type": "ANY"}}]
    rules += [{"principals": {"type": "ANY"}, "users": {"values": ["nobody"]}}]
    rules += [{"principals": {"type": "ANY"}, "users": {"type": "NONE"}}]
    cluster.start_master(acls=json.dumps({"run_tasks": rules}))
    agent, container = cluster.add_agent(), docker(images["plain"])
    for principal, uid in (("ops", 0), ("guest", 65534)):
        framework = cluster.subscribe(user="nobody", principal=principal)
        framework.launch(agent, task(agent, principal, "id -u; exit 3", container=container))
        assert framework.update(principal, state="TASK_FAILED")["message"] == "Container exited with status 3"
        assert int((sandbox(agent, framework, principal) / "stdout").read_text()) == uid
        framework.call("TEARDOWN")


def test_pod_as_marathon_sends_it_is_not_held_to_its_executors_disk(cluster):
    agent, framework = cluster.add_agent(container_disk_watch_interval="50ms"), cluster.subscribe()
    container = {"type": "MESOS", "linux_info": {"share_cgroups": False}}
    executor = {"type": "DEFAULT", "executor_id": m.ident("pod"), "framework_id": m.ident(framework.id)}
    executor |= {"container": container, "resources": [m.cpus(0.1), m.mem(32), m.disk(1)]}
    member = task(agent, "member", "head -c 3000000 /dev/zero >file; sleep 0.5", container=container)
    group = m.operation("LAUNCH_GROUP", executor=executor, task_group={"tasks": [member]})
    framework.accept(framework.offers(agent, cpus=1.1), group)
    framework.update("member", state="TASK_FINISHED")
