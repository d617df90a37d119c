"""Fits a line with torch.distributed. After a restart of its gang, it goes on from its last checkpoint.

offerd submit --gang --torch --count 2 --retries 3 --mem 1G --upload . --requirements requirements.txt \\
    -- python3 train.py /shared/model.pt
"""

import argparse
import time
from pathlib import Path

import torch
from torch import distributed, nn


def main(checkpoint: Path, epochs: int, pause: float) -> None:
    distributed.init_process_group("gloo")  # Reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
    rank = distributed.get_rank()
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epoch"]
    print(f"Rank {rank} of {distributed.get_world_size()} starts after epoch {done}", flush=True)

    inputs = torch.randn(256, 1, generator=torch.Generator().manual_seed(rank))
    for epoch in range(done + 1, epochs + 1):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), 3 * inputs + 1).backward()  # Averages the gradients of all ranks.
        optimizer.step()
        if rank == 0:
            # Rename a whole file into place, so that a kill never leaves half a checkpoint.
            partial = checkpoint.with_suffix(".partial")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, partial)
            partial.replace(checkpoint)
        time.sleep(pause)

    if rank == 0:
        print(f"y = {model.module.weight.item():.2f} x + {model.module.bias.item():.2f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a path that all agents share")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--pause", type=float, default=0, help="seconds after each epoch, to leave time for a kill")
    main(**vars(parser.parse_args()))
