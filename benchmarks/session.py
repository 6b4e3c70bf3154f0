"""What a Session costs: in a step, in a save, at its start and at a planned stop.

Run it with `make bench`. Two ranks on loopback, on CPU, with a board as under an agent.
"""

import io
import multiprocessing
import os
import resource
import signal
import socket
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stderr, suppress
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from torchrelay.protocol.shared_progress import PROGRESS_VARIABLE, SharedProgress
from torchrelay.train import Session

RANKS = 2
ROUNDS = 15
STEPS = 2000
LARGE = 10**8
WIDTHS = (128, 100_000)


class Numbers(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def seconds_a_step(loop, step):
    """Of processor time, in all threads. Nothing here waits, and a busy machine then matters less."""
    started = time.process_time()
    for _ in loop:
        step()
    return (time.process_time() - started) / STEPS


def show(label, samples, unit):
    if dist.get_rank() == 0:
        print(f"  {label:<44}{statistics.median(samples) * {'µs': 1e6, 'ms': 1e3}[unit]:8.1f} {unit}")


def heading(text):
    if dist.get_rank() == 0:
        print(f"\n{text}, median of {ROUNDS}:")


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def time_first_batch(folder):
    """It runs first, before memory has had a higher peak. The baseline is the table of a sampler."""
    with Session(folder) as session:
        ways = {"session.batches": lambda: next(session.batches(range(LARGE), 64))}
        ways["torch.randperm"] = lambda: torch.randperm(LARGE)
        if dist.get_rank() == 0:
            print(f"The first batch of {LARGE:,} shuffled samples:")
        for label, way in ways.items():
            before, started = peak_bytes(), time.perf_counter()
            way()
            took, grew = time.perf_counter() - started, peak_bytes() - before
            if dist.get_rank() == 0:
                print(f"  {label:<44}{took * 1e3:8.1f} ms{grew / 1e6:8.1f} MB")


def compare_steps(folder):
    """A step updates one weight, as a real one's noise would drown the difference. The loops take turns."""
    share, weight = 8, torch.zeros(1, requires_grad=True)
    samples, optimizer = STEPS * share, torch.optim.SGD([weight], lr=0.1)

    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    def loader():
        return DataLoader(range(samples), share, shuffle=True)

    pairs = {
        "steps": (lambda: range(STEPS), lambda: session.steps(session.step + STEPS)),
        "a dataset": (loader, lambda: session.batches(range(samples * RANKS), share * RANKS)),
        "a stream": (
            lambda: DataLoader(Numbers(samples), share),
            lambda: session.batches(Numbers(samples * RANKS), share * RANKS),
        ),
        "the script's loader": (loader, lambda: session.batches(loader())),
    }
    heading("A step, without a Session and then how much more with one")
    for label, (bare, ours) in pairs.items():
        without, more = [], []
        for _ in range(ROUNDS):
            without.append(seconds_a_step(bare(), step))
            with (
                redirect_stderr(io.StringIO()),
                Session(folder, weight=weight, sgd=optimizer, fresh=True) as session,
            ):
                more.append(seconds_a_step(ours(), step) - without[-1])
        show(label, without, "µs")
        show("  more", more, "µs")


def time_saves(folder, width):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, 64)).sum().backward()
    optimizer.step()
    starts, pauses, stops = [], [], []
    board = SharedProgress.of_this_rank()
    for _ in range(ROUNDS):
        dist.barrier()
        started = time.perf_counter()
        with suppress(SystemExit), Session(folder, model=model, optimizer=optimizer) as session:
            starts.append(time.perf_counter() - started)
            for _ in session.steps(session.step + 1):
                dist.barrier()
            started = time.perf_counter()
            session.save()
            pauses.append(time.perf_counter() - started)
            while board.read().saved_step != session.step:
                time.sleep(0.001)
            for _ in session.steps(session.step + 1):
                dist.barrier()
                started = time.perf_counter()
                os.kill(os.getpid(), signal.SIGTERM)
        stops.append(time.perf_counter() - started)
    heading(f"DDP and AdamW with {3 * sum(each.nbytes for each in model.parameters()) / 1e6:.1f} MB of state")
    show("entering the Session, with its load", starts, "ms")
    show("training's pause for a periodic save", pauses, "ms")
    show("SIGTERM to SystemExit, with its save", stops, "ms")


def rank_main(rank, port, scratch):
    torch.set_num_threads(1)
    os.environ |= {PROGRESS_VARIABLE: str(scratch / f"board-{rank}"), "GLOO_SOCKET_IFNAME": "lo"}
    SharedProgress.create(os.environ[PROGRESS_VARIABLE])
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
    time_first_batch(scratch / "large")
    compare_steps(scratch / "steps")
    for width in WIDTHS:
        with redirect_stderr(io.StringIO()):  # Each stop says so.
            time_saves(scratch / f"saves-{width}", width)
    dist.barrier()
    dist.destroy_process_group()


def main():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        context = multiprocessing.get_context("spawn")
        ranks = [context.Process(target=rank_main, args=(rank, port, Path(scratch))) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("a rank failed")


if __name__ == "__main__":
    main()
