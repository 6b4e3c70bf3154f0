"""What a Session costs: in a step, in a save, at its start and at a planned stop.

Run it with `make bench`. Two ranks on loopback, on CPU, with a board as under an agent.
"""

import io
import multiprocessing
import os
import signal
import socket
import statistics
import tempfile
import time
from contextlib import redirect_stderr, suppress
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from torchrelay.train import Session
from torchrelay.wire.board import BOARD_VARIABLE, Board

RANKS = 2
ROUNDS = 15
STEPS = 2000
WIDTHS = (128, 100_000)


def seconds_a_step(loop):
    """Of processor time, in all threads. Nothing here waits, and a busy machine then matters less."""
    started = time.process_time()
    for _ in loop:
        pass
    return (time.process_time() - started) / STEPS


def show(label, samples, unit):
    if dist.get_rank() == 0:
        print(f"  {label:<44}{statistics.median(samples) * {'µs': 1e6, 'ms': 1e3}[unit]:8.1f} {unit}")


def heading(text):
    if dist.get_rank() == 0:
        print(f"\n{text}, median of {ROUNDS}:")


def compare_steps(folder):
    """The steps are empty, since a real one's noise would drown the difference. The loops take turns."""
    share = 8
    with Session(folder) as session:
        loops = {
            "range": lambda: range(STEPS),
            "session.steps": lambda: session.steps(session.step + STEPS),
            "DataLoader": lambda: DataLoader(range(STEPS * share), batch_size=share, shuffle=True),
            "session.batches": lambda: session.batches(range(STEPS * share * RANKS), share * RANKS),
        }
        rounds = [{label: seconds_a_step(loop()) for label, loop in loops.items()} for _ in range(ROUNDS)]
    heading("An empty step")
    for label in loops:
        show(label, [each[label] for each in rounds], "µs")


def time_saves(folder, width):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, 64)).sum().backward()
    optimizer.step()
    starts, pauses, stops = [], [], []
    board = Board.of_this_rank()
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
    os.environ |= {BOARD_VARIABLE: str(scratch / f"board-{rank}"), "GLOO_SOCKET_IFNAME": "lo"}
    Board.create(os.environ[BOARD_VARIABLE])
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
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
