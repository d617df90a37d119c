"""The present agent takes over the release's store of images, and a task that runs on one of them."""

from pathlib import Path

from harness.waiting import eventually
from runtime.conftest import base_image, registry  # noqa: F401
from runtime.test_images import mesos

from .release import command_task
from .test_running_cluster import output, release, stop  # noqa: F401


def test_running_task_and_stored_image_outlast_the_upgrade(cluster, release, registry):  # noqa: F811
    def launch(name, script):
        container = {"type": "MESOS", **mesos(image)}
        framework.launch(agent, command_task(agent, name, script) | {"container": container})

    image = registry.push("app")
    agent, framework = cluster.add_agent(command=release), cluster.subscribe(checkpoint=True)
    old_store = Path(agent.flags["work_dir"], "images/v1/images")
    launch("old", "until [ -e go ]; do sleep 0.05; done; cat /etc/release")
    framework.update("old", state="TASK_RUNNING")
    stop(agent)
    registry.process.kill()
    agent.start()
    launch("new", "grep inside /etc/release")
    framework.update("new", state="TASK_FINISHED")
    assert agent.post("PRUNE_IMAGES", excluded_images=[]) == 200
    next(Path(agent.flags["work_dir"]).glob("slaves/*/frameworks/*/executors/old/runs/latest")).joinpath("go").touch()
    framework.update("old", state="TASK_FINISHED")
    assert output(agent, framework, "old") == "inside\n"
    eventually(lambda: agent.post("PRUNE_IMAGES", excluded_images=[]) == 200 and not any(old_store.iterdir()))
