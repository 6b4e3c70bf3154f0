"""The interface of whatever `batches` reads from: a pass over the data that can begin at any batch."""

from __future__ import annotations

import multiprocessing
from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any, Callable, Generator, Iterator, NamedTuple

from torch.utils.data import DataLoader

from torchrelay.train.data.sharding import MicroBatch
from torchrelay.train.errors import FolderRefused
from torchrelay.train.runtime.rng import all_seeds, draw_seeds
from torchrelay.train.runtime.sigterm import blocked_for_spawned_workers, shield_from_all_but


class ReaderBatch(NamedTuple):
    position: int
    """What `read` takes to begin with this batch."""
    parts: list[MicroBatch]
    data: Iterator[Any]
    """Has one item for each part. Batches may share it, so they are consumed in order."""
    state: dict[str, Any]
    """What else `read` needs to begin with this batch. A `digest` in it identifies the batch."""


class BatchReader(ABC):
    source: Any = None
    """The script's object that decides the order, if any."""
    is_rank_local = False
    """Whether the script shares the data out itself, so that a position holds at one size only."""

    @property
    def length(self) -> int | None:
        """The last position, if that is known beforehand."""
        return None

    def batches_from(self, start: int) -> int | None:
        """Return how many batches a pass has from that position on, if that is known beforehand."""
        return None

    @abstractmethod
    def read(self, start: int, seed: int, saved: dict[str, Any] | None) -> Generator[ReaderBatch]:
        """Yield the batches from position `start` on. `saved` is the state of that batch, after a resume."""

    def seeds_for(self, seed: int, saved: dict[str, Any] | None) -> dict[str, int]:
        """Return the seeds that the source runs under in this pass, apart from the training's generators."""
        if saved:
            return dict(saved["seeds"])
        return draw_seeds() if self.is_rank_local else all_seeds(seed)


def not_reproducible(reason: str) -> FolderRefused:
    return FolderRefused(
        f"the data cannot be resumed where the checkpoint left it, as {reason}: give it the same content, "
        "settings and seeds in every run, or use --fresh to start anew"
    )


def start_loader(loader: DataLoader[Any]) -> Iterator[Any]:
    context = loader.multiprocessing_context or multiprocessing
    spawns = loader.num_workers > 0 and context.get_start_method() == "spawn"
    with blocked_for_spawned_workers() if spawns else nullcontext():
        return iter(loader)


def start_worker(rank_process: int, then: Callable[[int], None] | None, worker: int) -> None:
    shield_from_all_but(rank_process)  # A forked worker has done this already.
    if then:
        then(worker)
