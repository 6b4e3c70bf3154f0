"""Train a classifier of handwritten digits that can be killed, evicted or resized at any moment.

Run it alone, under torchrun, or with `torchrelay run`. Run it again, at any size, and it goes on from there.
"""

import argparse
import math
import os
import signal

import torch
import torch.distributed as dist
from digits import GLOBAL_BATCH, PEAK_LEARNING_RATE, accuracy, join_group, load_split
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from torchrelay.train import Session


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def kill_last_rank_once() -> None:
    if dist.get_rank() == dist.get_world_size() - 1 and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
        os.kill(os.getpid(), signal.SIGKILL)


def train(model: nn.Module, training: TensorDataset, args: argparse.Namespace) -> None:
    replica = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(replica.parameters())
    steps = args.epochs * math.ceil(len(training) / GLOBAL_BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LEARNING_RATE, total_steps=steps)

    with Session(
        args.checkpoints,
        model=replica,
        optimizer=optimizer,
        schedule=schedule,
        save_every=args.save_every,
        snapshot_budget=args.snapshot_budget,
    ) as session:
        if session.step:
            say(f"resumed from step {session.step} at world size {dist.get_world_size()}")
        for epoch in session.epochs(args.epochs):
            for images, labels in session.batches(training, global_batch=GLOBAL_BATCH):
                if session.step == args.kill_at:
                    kill_last_rank_once()
                loss = nn.functional.cross_entropy(replica(images), labels)
                optimizer.zero_grad()
                session.weighted(loss).backward()  # The ranks' shares of a batch may be unequal.
                optimizer.step()
                schedule.step()
                session.log(loss=loss)
            with session.phase("eval", hang_after="5m"):
                score = accuracy(model, *training.tensors)
                session.log(accuracy=score)
                say(f"epoch {epoch + 1}/{args.epochs}  step {session.step}  accuracy {score:.1%}")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    default_backend = "nccl" if torch.cuda.is_available() else "gloo"
    parser.add_argument(
        "--checkpoints",
        metavar="FOLDER",
        help="a path or URL that all ranks share (default: the job's output)",
    )
    parser.add_argument(
        "--save-every",
        type=lambda text: int(text) if text.isdigit() else text,
        default="10s",
        help="a duration, or a count of steps",
    )
    parser.add_argument(
        "--snapshot-budget", type=float, default=0.03, help="the share of the time for snapshots in memory"
    )
    parser.add_argument(
        "--kill-at", type=int, metavar="STEP", help="kill -9 a rank there, to see the recovery"
    )
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default=default_backend, help="gloo uses CPUs")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    torch.set_num_threads(1)  # The model is tiny: more threads only compete with other ranks for cores.
    torch.manual_seed(args.seed)
    device = join_group(args.backend)
    images, held_out_images, labels, held_out_labels = load_split(device)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)

    train(model, TensorDataset(images, labels), args)

    say(f"held-out accuracy: {accuracy(model, held_out_images, held_out_labels):.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
