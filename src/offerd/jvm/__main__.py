"""The child of a JVM: `python -m offerd.jvm SERVICE PROTOCOL`. Settings and secrets come in frames."""

import importlib
import logging
import sys

import uvloop

from offerd.jvm.channel import PROTOCOL, Channel
from offerd.model.errors import OfferdError, UnsupportedError


async def main(service: str, protocol: str) -> None:
    logging.basicConfig(format=f"offerd {service} driver: %(message)s")
    logging.getLogger("offerd.jvm").setLevel(logging.INFO)
    async with Channel() as channel:
        try:
            if protocol != PROTOCOL:
                raise UnsupportedError(
                    f"These Java classes are from another version of offerd than {sys.executable} has. "
                    "Build them again with 'offerd jvm-classpath'."
                )
            await importlib.import_module(f"offerd.jvm.{service}").serve(channel)
        except OfferdError as error:
            channel.send("error", str(error))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
