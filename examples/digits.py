"""Train a small classifier on scikit-learn's handwritten digits with DistributedDataParallel.

Run it alone, or once per rank with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set.
"""

import argparse
import hashlib
import os
import sys

import torch
import torch.distributed as dist

# DDP would import this later, when its default arguments would capture the process group. The group's
# threads would then outlive destroy_process_group, and could abort the interpreter as it exits.
import torch.distributed.nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

GLOBAL_BATCH = 128
PEAK_LEARNING_RATE = 0.02


def say(line: str) -> None:
    """Print with a single write, so that ranks sharing a pipe never split each other's lines."""
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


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


def load_split(device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return training images, held-out images, and the labels of each. No seed changes the split."""
    images, labels = load_digits(return_X_y=True)
    pixels = (images / 16).astype("float32")
    parts = train_test_split(pixels, labels, test_size=0.2, stratify=labels, random_state=0)
    return tuple(torch.as_tensor(part, device=device) for part in parts)


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return (model(images).argmax(dim=1) == labels).float().mean().item()


def train(model: nn.Module, images: Tensor, labels: Tensor, *, epochs: int, seed: int) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    replica = DistributedDataParallel(model)
    steps = len(images) // GLOBAL_BATCH
    optimizer = torch.optim.AdamW(replica.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LEARNING_RATE, total_steps=epochs * steps)
    shuffler = torch.Generator().manual_seed(seed)  # Every rank draws the same batches.

    for epoch in range(1, epochs + 1):
        order = torch.randperm(len(images), generator=shuffler)
        epoch_loss = torch.zeros((), device=images.device)
        for batch in order.split(GLOBAL_BATCH)[:steps]:
            share = batch[rank::world_size]
            losses = nn.functional.cross_entropy(replica(images[share]), labels[share], reduction="none")
            loss = losses.sum() / GLOBAL_BATCH
            optimizer.zero_grad()
            # DDP averages over ranks. Undoing that gives the batch's gradient even when shares are unequal.
            (loss * world_size).backward()
            optimizer.step()
            schedule.step()
            epoch_loss += loss.detach() / steps
        dist.all_reduce(epoch_loss)
        if rank == 0:
            training_accuracy = accuracy(model, images, labels)
            say(f"epoch {epoch}/{epochs}  loss {epoch_loss.item():.4f}  accuracy {training_accuracy:.1%}")


def weights_agree(model: nn.Module, device: torch.device) -> bool:
    """Print this rank's digest of the weights, and return whether every rank has the same one."""
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    digest = hashlib.sha256(weights.numpy().tobytes())
    say(f"rank {dist.get_rank()} of {dist.get_world_size()}: weights sha256 {digest.hexdigest()[:16]}")
    own = torch.tensor(list(digest.digest()), dtype=torch.uint8, device=device)
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, own)
    return all(torch.equal(own, other) for other in gathered)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    default_backend = "nccl" if torch.cuda.is_available() else "gloo"
    parser.add_argument("--backend", choices=["gloo", "nccl"], default=default_backend, help="gloo uses CPUs")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    if args.backend == "nccl" and not torch.cuda.is_available():
        parser.error("--backend nccl needs a CUDA device")
    return args


def main() -> None:
    args = parse_args()
    torch.set_num_threads(1)  # The model is tiny: more threads only compete with other ranks for cores.
    torch.manual_seed(args.seed)
    device = join_group(args.backend)
    images, held_out_images, labels, held_out_labels = load_split(device)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)

    train(model, images, labels, epochs=args.epochs, seed=args.seed)

    identical = weights_agree(model, device)
    if identical and dist.get_rank() == 0:
        say(f"held-out accuracy: {accuracy(model, held_out_images, held_out_labels):.1%}")
        say(f"all {dist.get_world_size()} ranks hold identical weights")
    dist.barrier()  # Rank 0 hosts the store, so it must not leave while another rank is still at work.
    dist.destroy_process_group()
    if not identical:
        sys.exit("the ranks hold different weights")


if __name__ == "__main__":
    main()
