"""A shuffled, interleaved stream on several ranks, each of which logs its batches."""

import random
import time

import datasets
import torch.distributed as dist

import relume.torch

dist.init_process_group("gloo")
parts = [datasets.Dataset.from_dict({"n": range(at, 600, 2)}).to_iterable_dataset(4) for at in (0, 1)]
stream = datasets.interleave_datasets(parts, [0.5, 0.5], seed=3).shuffle(seed=1, buffer_size=16)
stream = stream.map(lambda row: {"noise": random.random()})
loader = relume.torch.DataLoader(stream, batch_size=3, num_workers=2, seed=1)
batches = loader.cycle()
with open(f"log{dist.get_rank()}", "a", buffering=1) as log, relume.Checkpointer("run", every=7) as ckpt:
    ckpt.track_all()
    for step in ckpt.steps(260):
        batch = next(batches)
        print(step, loader.epoch, batch["n"].tolist(), batch["noise"].tolist(), sep=";", file=log)
        time.sleep(0.003)
dist.destroy_process_group()
