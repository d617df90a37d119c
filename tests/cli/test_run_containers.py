"""The options of `offerd run` for a task's container, with a real registry and runc."""

from runtime.conftest import base_image, registry  # noqa: F401


def test_pull_workdir_volume_and_shm_size(terminal, cluster, registry, tmp_path):  # noqa: F811
    cluster.add_agent()
    terminal.use(cluster.master.address)
    (shared := tmp_path / "shared").mkdir()
    (shared / "file").write_text("mounted\n")

    def output(*options, script):
        result = terminal.run("run", "--image", image, *options, "--", "sh", "-c", script)
        assert result.returncode == 0, result.stderr
        return result.stdout

    image = registry.push("app", "env=VERSION=1")
    options = "--volume", f"{shared}:/data:ro", "--workdir", "/data", "--shm-size", "7M"
    assert output(*options, script="cat file; grep -c size=7168k /proc/mounts") == "mounted\n1\n"
    registry.push("app", "env=VERSION=2")
    assert output("--pull", script="echo $VERSION") == "2\n"
