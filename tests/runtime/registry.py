"""Debian's docker-registry on loopback, and images that are built here from busybox."""

import contextlib
import json
import shutil
import socket
import subprocess

from harness.waiting import eventually

PROGRAMS = ("runc", "skopeo", "umoci", "docker-registry", "busybox")
LOGIN = "builder:sesame"
_HTPASSWD = "builder:$2b$04$KPEua69vKpsTv0cF.DN4HO4xZ3YxyiRQR.VNs.xLhp13o3Z7XyNVa"


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


def build_base(directory):
    """An OCI layout with the tag `base`."""
    (root := directory / "root/bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root)
    for applet in set(run("busybox", "--list").split()) - {"busybox"}:
        (root / applet).symlink_to("busybox")
    (directory / "root/etc").mkdir()
    (directory / "root/etc/passwd").write_text("root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/:/bin/sh\n")
    (directory / "root/etc/release").write_text("inside\n")
    run("umoci", "init", "--layout", "oci", cwd=directory)
    run("umoci", "new", "--image", "oci:base", cwd=directory)
    run("umoci", "insert", "--image", "oci:base", "root", "/", cwd=directory)


class Registry:
    def __init__(self, layout_directory, address, process):
        self.directory, self.address, self.process = layout_directory, address, process

    def push(self, name, *settings, format="v2s2", to=None):
        """`settings` are those of `umoci config`, without their prefix. Returns the image's full name."""
        options = [f"--config.{setting}" for setting in settings]
        run("umoci", "config", "--image", "oci:base", "--tag", "next", *options, cwd=self.directory)
        remote = ["--dest-tls-verify=false", f"--dest-creds={LOGIN}", f"--format={format}"]
        run("skopeo", "copy", *remote, "oci:oci:next", to or f"docker://{self.address}/{name}", cwd=self.directory)
        return f"{self.address}/{name}"


@contextlib.contextmanager
def serving(directory, layout_directory, private=False):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (directory / "htpasswd").write_text(_HTPASSWD)
    settings = {"version": 0.1, "http": {"addr": f"127.0.0.1:{port}"}, "log": {"level": "error"}}
    settings["storage"] = {"filesystem": {"rootdirectory": str(directory / "blobs")}}
    if private:
        settings["auth"] = {"htpasswd": {"realm": "test", "path": str(directory / "htpasswd")}}
    (directory / "registry.yml").write_text(json.dumps(settings))

    def answers():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["docker-registry", "serve", directory / "registry.yml"], **quiet) as process:
        try:
            eventually(answers)
            yield Registry(layout_directory, f"127.0.0.1:{port}", process)
        finally:
            process.kill()
