"""An MPI program: each rank sums a part of the integral of 4 / (1 + x^2), and rank 0 prints the total."""

from mpi4py import MPI

STEPS = 1_000_000

world = MPI.COMM_WORLD
part = sum(4 / (1 + ((step + 0.5) / STEPS) ** 2) for step in range(world.rank, STEPS, world.size)) / STEPS
total = world.reduce(part)
if world.rank == 0:
    print(f"{world.size} ranks: pi = {total:.8f}")
