"""Opens the store of the jobs framework: in SQLite for a single master, and in ZooKeeper for an elected one."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from offerd.daemons.master.jobs.channel import Config
from offerd.daemons.master.jobs.stores import JOBS_FILE, lock_jobs
from offerd.store.group_commit import Backend
from offerd.store.sqlite import Database


@asynccontextmanager
async def open_backend(config: Config) -> AsyncIterator[Backend]:
    with lock_jobs(work_dir := Path(os.fsdecode(config.work_dir))):
        if not config.zk:
            yield Database(work_dir / JOBS_FILE)
            return
        from offerd.store.zookeeper.copying import CopiedJournal
        from offerd.store.zookeeper.journal import ZkJournal
        from offerd.store.zookeeper.local_copy import JOBS, LocalCopy
        from offerd.store.zookeeper.session import ZkSession

        async with ZkSession(config.zk, config.zk_session_timeout) as session:
            await session.prepare(JOBS)
            journal, copy = ZkJournal(session, config.leader_node, name=JOBS), LocalCopy(work_dir, JOBS)
            journal.take_over()
            copy.check(config.zk, journal.position)
            yield CopiedJournal(journal, copy)
