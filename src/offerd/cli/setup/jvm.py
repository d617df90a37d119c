"""`offerd jvm-classpath`: the classes with which a framework on the JVM needs no libmesos."""

from collections.abc import Sequence
from pathlib import Path

from offerd.cli.options import Parser
from offerd.jvm.classpath import driver_jar

_EPILOG = """The class path is one jar, built with the JDK on first use. Put it in front of the framework's own:
java -cp "$(offerd jvm-classpath lib/mesos-1.11.0.jar):lib/*" MAIN_CLASS"""


def main(arguments: Sequence[str]) -> None:
    parser = Parser("jvm-classpath", epilog=_EPILOG)
    parser.add_argument("jar", type=Path, metavar="MESOS_JAR", help="the framework's jar that has org.apache.mesos")
    print(driver_jar(parser.parse_args(arguments).jar))
