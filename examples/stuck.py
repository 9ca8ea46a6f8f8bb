"""A job that hangs: at its fourth step, rank 1 never gets its batch. Run it with `--hang-after 15s`."""

import time

import torch
import torch.distributed as dist


def load_batch(step):
    if step == 3 and dist.get_rank() == 1:
        time.sleep(3600)
    return torch.ones(4)


dist.init_process_group("gloo")
for step in range(10):
    dist.all_reduce(load_batch(step))
dist.destroy_process_group()
