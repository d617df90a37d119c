"""A SQLite database on a persistent volume. The volume, and the resources reserved with it, outlive each framework.

python database.py create
python database.py query 'create table notes (text)'
python database.py destroy
"""

import argparse
import asyncio

import offerd

ROLE, VOLUME, LABELS = "db", "notes", {"database": "notes"}
CPUS, MEM, DISK = 0.5, 128, 64
RUN_SQL = """
import sqlite3, sys
with sqlite3.connect("data/notes.sqlite3") as database:
    for row in database.execute(sys.argv[1]):
        print(*row, sep="|")
"""


def claim(offer: offerd.Offer, action: str) -> offerd.Portion | None:
    if action != "create":  # The labels tell this reservation from the role's others.
        return offer.take(cpus=CPUS, mem=MEM, labels=LABELS, volume=VOLUME)
    portion = offer.take(cpus=CPUS, mem=MEM, disk=DISK, prefer="unreserved-only")
    return portion and portion.reserve(LABELS).create_volume(VOLUME, "data")


async def main(action: str, statement: str) -> None:
    async with offerd.Scheduler(role=ROLE) as scheduler:
        exists = any((it.role, it.id) == (ROLE, VOLUME) for it in await scheduler.operator.volumes())
        if exists == (action == "create"):
            raise SystemExit("The database exists already." if exists else "No connected agent has the database.")
        async for offer in scheduler.offers():
            if portion := claim(offer, action):
                if action == "destroy":
                    portion.destroy_volume().unreserve()
                    return
                job = portion.launch(offerd.Command(["python3", "-c", RUN_SQL, statement]))
                break
        [task] = await job.wait()
        if not task.succeeded:
            raise SystemExit((await scheduler.read(task, "stderr")).decode() if task.exit_code else task.message)
        print((await scheduler.read(task, "stdout")).decode(), end="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["create", "query", "destroy"])
    parser.add_argument("statement", nargs="?", default="vacuum")
    asyncio.run(main(**vars(parser.parse_args())))
