import os
import shutil
import subprocess
from pathlib import Path

import pytest

from interop.installs import spark_home
from offerd.jvm.classpath import driver_jar

from .puppet import Puppet, javac, small_mesos_jar


@pytest.fixture(scope="session")
def small_jar(tmp_path_factory):
    if not shutil.which("javac"):
        pytest.skip("needs: apt-get install default-jdk-headless")
    return small_mesos_jar(tmp_path_factory.mktemp("mesos"))


@pytest.fixture(scope="session", params=["small", pytest.param("real", marks=pytest.mark.interop)])
def classpath(request, tmp_path_factory, small_jar):
    """The real jar is Spark's, unless INTEROP_MESOS_CLASSPATH names another, followed by its protobuf."""
    own = str(small_jar)
    if request.param == "real":
        own = os.environ.get("INTEROP_MESOS_CLASSPATH") or str(next(spark_home().glob("jars/mesos-*.jar")))
    folder = tmp_path_factory.mktemp("puppet")
    javac("-d", folder, Path(__file__).with_name("Puppet.java"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        return f"{driver_jar(Path(own.split(':')[0]))}:{own}:{folder}"


@pytest.fixture
def jvm(classpath, tmp_path):
    """Starts a JVM in a process group of its own, with these variables. Its output is in `jvm.log`."""
    started = []

    def start(role="Scheduler", **variables):
        started.append(puppet := Puppet(classpath, role))
        with (tmp_path / "jvm.log").open("ab") as log:
            puppet.process = subprocess.Popen(
                puppet.command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
            )
        puppet.accept()
        return puppet

    yield start
    for puppet in started:
        puppet.close()
        puppet.process.kill()
        puppet.process.wait()
