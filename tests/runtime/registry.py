"""Debian's docker-registry on loopback, and images that are built here from busybox."""

import base64
import contextlib
import functools
import hashlib
import http.client
import io
import json
import shutil
import socket
import subprocess
import tarfile

from harness.cluster import claim_ports
from harness.waiting import eventually

PROGRAMS = ("runc", "skopeo", "umoci", "docker-registry", "busybox")
LOGIN = "builder:sesame"
AUTH = base64.b64encode(LOGIN.encode()).decode()
_OCI = "application/vnd.oci.image"
_LAYER_TYPE = f"{_OCI}.layer.v1.tar"
_SUFFIXES = {b"\x1f\x8b": "+gzip", b"\x28\xb5": "+zstd"}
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
    def __init__(self, layout_directory, address, process, log):
        self.directory, self.address, self.process, self.log = layout_directory, address, process, log
        self.manifests = {}

    def push(self, name, *settings, format="v2s2", to=None):
        """`settings` are those of `umoci config`, without their prefix. Returns the image's full name."""
        options = [f"--config.{setting}" for setting in settings]
        run("umoci", "config", "--image", "oci:base", "--tag", "next", *options, cwd=self.directory)
        remote = ["--dest-tls-verify=false", f"--dest-creds={LOGIN}", f"--format={format}"]
        run("skopeo", "copy", *remote, "oci:oci:next", to or f"docker://{self.address}/{name}", cwd=self.directory)
        return f"{self.address}/{name}"

    def push_layers(self, name, *layers, **config):
        """Push an image that has these archives, compressed or not, above the base. Returns its full name."""
        blobs = [self.base, *layers]
        digests = [{"digest": self.upload(name, blob), "size": len(blob)} for blob in blobs]
        kinds = [_LAYER_TYPE + _SUFFIXES.get(blob[:2], "") for blob in blobs]
        rootfs = {"type": "layers", "diff_ids": [it["digest"] for it in digests]}
        encoded = json.dumps({"os": "linux", "architecture": "amd64", "config": config, "rootfs": rootfs}).encode()
        described = {"mediaType": f"{_OCI}.config.v1+json", "digest": self.upload(name, encoded), "size": len(encoded)}
        listed = [it | {"mediaType": kind} for it, kind in zip(digests, kinds, strict=True)]
        self.put_manifest(name, "manifest", config=described, layers=listed)
        return f"{self.address}/{name}"

    def put_manifest(self, name, kind, **fields):
        """Returns the manifest's descriptor, which is also kept in `manifests`."""
        media_type = f"{_OCI}.{kind}.v1+json"
        body = json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode()
        self._request("PUT", f"/v2/{name}/manifests/latest", body, {"Content-Type": media_type})
        self.manifests[name] = {"mediaType": media_type, "digest": digest_of(body), "size": len(body)}
        return self.manifests[name]

    def upload(self, name, blob):
        location = self._request("POST", f"/v2/{name}/blobs/uploads/").getheader("Location")
        self._request("PUT", f"{location}&digest={digest_of(blob)}", blob)
        return digest_of(blob)

    def gets(self, part):
        """How many GET requests have had this in their path."""
        return sum('"GET ' in line and part in line for line in self.log.read_text().splitlines())

    @functools.cached_property
    def base(self):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
            archive.add(self.directory / "root", ".")
        return buffer.getvalue()

    def _request(self, method, path, body=b"", headers=()):
        with contextlib.closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request(method, path, body, {"Authorization": f"Basic {AUTH}", **dict(headers)})
            answer = connection.getresponse()
            assert answer.status < 300, answer.read()
            return answer


def digest_of(blob):
    return f"sha256:{hashlib.sha256(blob).hexdigest()}"


@contextlib.contextmanager
def serving(directory, layout_directory, private=False):
    claim, ports = claim_ports()
    port = next(ports)
    (directory / "htpasswd").write_text(_HTPASSWD)
    settings = {"version": 0.1, "http": {"addr": f"127.0.0.1:{port}"}, "log": {"level": "error"}}
    settings["storage"] = {"filesystem": {"rootdirectory": str(directory / "blobs")}}
    if private:
        settings["auth"] = {"htpasswd": {"realm": "test", "path": str(directory / "htpasswd")}}
    (directory / "registry.yml").write_text(json.dumps(settings))

    def answers():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    command, log = ["docker-registry", "serve", directory / "registry.yml"], directory / "access.log"
    with claim, log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(answers)
            yield Registry(layout_directory, f"127.0.0.1:{port}", process, log)
        finally:
            process.kill()
