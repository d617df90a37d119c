"""A service: web servers that are replaced when they end or fail their health check.

The servers outlive this program, and its next run takes them over. Only `--stop` ends them.

python service.py --count 2
"""

import argparse
import asyncio
import contextlib

import offerd

# The server listens on all addresses, since the health check comes over loopback. It serves an empty folder.
SERVER = offerd.Command(
    ["sh", "-c", "mkdir site && exec python3 -m http.server --directory site $OFFERD_PORT"],
    health_check=offerd.HealthCheck(http="/", interval=1, timeout=2, failures=3),
)


async def main(count: int, stop: bool) -> None:
    async with offerd.Scheduler(id_file="service.id") as scheduler:
        if stop:
            await scheduler.tear_down()
            return
        request = offerd.Request(cpus=0.1, mem=64, ports=1, count=count)
        async for task in scheduler.submit(request, SERVER, name="web", keep_alive=True).updates():
            if task.ended:
                print(f"Server {task.index} has ended: {task.message}", flush=True)
            elif task.healthy:
                print(f"Server {task.index} is up at http://{task.agent.hostname}:{task.ports[0]}/", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2)
    parser.add_argument("--stop", action="store_true")
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main(**vars(parser.parse_args())))
