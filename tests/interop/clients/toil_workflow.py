"""A Toil workflow that adds up squares, each from a job of its own. It takes Toil's own arguments."""

from toil.common import Toil
from toil.job import Job

SMALL = {"cores": 1, "memory": "200M", "disk": "10M"}


def fan_out(job, count):
    squares = [job.addChildFn(square, number, **SMALL).rv() for number in range(count)]
    return job.addFollowOnFn(total, squares, **SMALL).rv()


def square(number):
    return number**2


def total(numbers):
    return sum(numbers)


if __name__ == "__main__":
    with Toil(Job.Runner.getDefaultArgumentParser().parse_args()) as toil:
        print(toil.start(Job.wrapJobFn(fan_out, 4, **SMALL)))
