import asyncio

from offerd import Command, Request, Scheduler
from offerd.client.scheduler import uploads
from offerd.client.scheduler.waiting import causes_of_waits

from .projects import write


def test_a_job_whose_upload_is_slow_does_not_blame_the_offers(shared, tmp_path, monkeypatch):
    async def send_slowly(*arguments):
        await may_send.wait()
        return await send(*arguments)

    async def run():
        async with Scheduler(shared.master.address) as scheduler:
            job = scheduler.submit(Request(cpus=0.1), Command(["true"], upload=write(tmp_path, {"file": "slow"})))
            cause = await anext(causes_of_waits(scheduler, job.request, lambda: (job.waiting, job.launched)))
            may_send.set()
            await job.wait()
            return cause, scheduler.is_uploading

    may_send, send = asyncio.Event(), uploads.send_uploads
    monkeypatch.setattr(uploads, "send_uploads", send_slowly)
    assert asyncio.run(run()) == ("The upload is still being sent to the master.", False)
