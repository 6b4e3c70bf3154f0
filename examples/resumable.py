"""Train a classifier of handwritten digits that can be killed, evicted or resized at any moment.

Run it alone, under torchrun, or with `torchrelay run`. Run it again, at any size, and it goes on from there.
"""

import argparse
import math
import os

import torch
import torch.distributed as dist

# DDP would import this later, when its default arguments would capture the process group. The group's
# threads would then outlive destroy_process_group, and could abort the interpreter as it exits.
import torch.distributed.nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from torchrelay.train import Session

GLOBAL_BATCH = 128
PEAK_LEARNING_RATE = 0.02


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def join_group(backend: str) -> torch.device:
    """Meet the other ranks, and return the device that this one trains on."""
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def load_split(device: torch.device) -> tuple[TensorDataset, TensorDataset]:
    """Return the training set and the held-out set. No seed changes the split."""
    images, labels = load_digits(return_X_y=True)
    pixels = (images / 16).astype("float32")
    parts = train_test_split(pixels, labels, test_size=0.2, stratify=labels, random_state=0)
    tensors = [torch.as_tensor(part, device=device) for part in parts]
    return TensorDataset(*tensors[0::2]), TensorDataset(*tensors[1::2])


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return (model(images).argmax(dim=1) == labels).float().mean().item()


def train(model: nn.Module, training: TensorDataset, args: argparse.Namespace) -> None:
    replica = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(replica.parameters())
    steps = args.epochs * math.ceil(len(training) / GLOBAL_BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LEARNING_RATE, total_steps=steps)

    with Session(
        args.checkpoints, model=replica, optimizer=optimizer, schedule=schedule, save_every=args.save_every
    ) as session:
        if session.step:
            say(f"resumed from step {session.step} at world size {dist.get_world_size()}")
        for epoch in session.epochs(args.epochs):
            for images, labels in session.batches(training, global_batch=GLOBAL_BATCH):
                loss = nn.functional.cross_entropy(replica(images), labels)
                optimizer.zero_grad()
                session.weighted(loss).backward()  # The ranks' shares of a batch may be unequal.
                optimizer.step()
                schedule.step()
            with session.phase("eval", hang_after="5m"):
                score = accuracy(model, *training.tensors)
                say(f"epoch {epoch + 1}/{args.epochs}  step {session.step}  accuracy {score:.1%}")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    default_backend = "nccl" if torch.cuda.is_available() else "gloo"
    parser.add_argument("--checkpoints", required=True, metavar="FOLDER", help="one that all ranks share")
    parser.add_argument(
        "--save-every",
        type=lambda text: int(text) if text.isdigit() else text,
        default="10s",
        help="a duration, or a count of steps",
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
    training, held_out = load_split(device)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)

    train(model, training, args)

    say(f"held-out accuracy: {accuracy(model, *held_out.tensors):.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
