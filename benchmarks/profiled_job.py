"""A rank that takes pairs of steps, one measured and logged, and writes the CPU time that each of those adds.

Two processes differ by more than measuring costs, and so does one process from second to second. Only
neighbouring steps can be compared. `benchmarks.slow_ranks` runs this.
"""

import ctypes
import gc
import inspect
import json
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.data import dataloader

from torchrelay import train

LAYERS, WARM_UP_STEPS = 12, 20

as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyInstanceMethod_New", ctypes.pythonapi))


class Switch:
    """Takes the profiler's wrappers and callback out of the process, and puts them back."""

    def __init__(self):
        [self.callback] = (each for each in gc.callbacks if "StepProfiler" in repr(each))
        owners = [torch.autograd, dist, dist.ProcessGroup, dist.Reducer, dist.Work, AsyncCollectiveTensor]
        self.wrappers = [
            (owner, name, each)
            for owner in (*owners, dataloader._BaseDataLoaderIter)
            for name, each in vars(owner).items()
            if inspect.isfunction(each) and each.__code__.co_filename.endswith("rank/profiler.py")
        ]

    def set(self, is_on):
        self.callback.__self__._is_on = is_on
        gc.callbacks[:] = [each for each in gc.callbacks if each != self.callback] + [self.callback] * is_on
        for owner, name, wrapper in self.wrappers:
            original = as_method(wrapper.__wrapped__) if inspect.isclass(owner) else wrapper.__wrapped__
            setattr(owner, name, wrapper if is_on else original)


def main(kind, pairs, results):
    dist.init_process_group("gloo")
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(LAYERS)))
    if kind == "FSDP2":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    batches = iter(dataloader.DataLoader(torch.zeros(1, 4).expand(10**7, 4)))

    def timed_step(*, logs):
        began = time.thread_time()
        loss = model(next(batches)).sum()
        loss.backward()
        optimizer.step()
        stepped = time.thread_time()
        if logs:
            train.log(loss=loss)
        return stepped - began, time.thread_time() - stepped

    for _ in range(WARM_UP_STEPS):
        timed_step(logs=True)
    switch, order, added = Switch(), random.Random(0), []
    for _ in range(int(pairs)):
        seconds = {}
        for is_on in order.sample((False, True), 2):
            switch.set(is_on)
            seconds[is_on] = timed_step(logs=is_on)
        added.append([on - off for off, on in zip(seconds[False], seconds[True], strict=True)])
    Path(results, f"{kind}-{dist.get_rank()}.json").write_text(json.dumps(added))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
