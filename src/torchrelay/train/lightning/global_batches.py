"""Gives every step the same samples at any number of ranks, for one ordinary `DataLoader`.

A training keeps the global batches that the ranks which began it would have formed, padding included, and the
present ranks share each one out. At the first size, every rank gets what Lightning would have given it.
"""

from __future__ import annotations

import copy
from typing import Any, Iterator, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler

from torchrelay.train.lightning.internals import pl


class BatchLayout(NamedTuple):
    """How a step's samples are divided."""

    ranks: int
    batch_size: int
    accumulation: int

    @property
    def batch(self) -> int:
        """The samples in one batch of every rank."""
        return self.ranks * self.batch_size

    @property
    def step(self) -> int:
        return self.batch * self.accumulation


def layout_to_use(
    kept: BatchLayout, before: BatchLayout, now: BatchLayout, *, is_new_run: bool
) -> BatchLayout:
    """Return the training's layout, which was `kept`, now that the script asks for `now` and not `before`."""
    if now.ranks == before.ranks:
        return kept if now == before else now
    if now.accumulation != kept.accumulation and now.step == kept.step:  # The script makes up for the size.
        return now
    rounding = max(each.ranks * max(each.batch_size, each.accumulation) for each in (before, now))
    if now.accumulation == before.accumulation:
        rounding = max(before.ranks, now.ranks) * now.accumulation
    follows_size = now[1:] == before[1:] or abs(now.step - before.step) < rounding
    return now if is_new_run and not follows_size else kept


def is_standard_shard(sampler: Any, rank: int, ranks: int) -> bool:
    """Return whether a sampler takes this rank's turns in one order, as Lightning's own do."""
    kinds = (DistributedSampler, pl.trainer.connectors.data_connector.DistributedSamplerWrapper)
    is_standard = any(type(sampler).__iter__ is each.__iter__ for each in kinds)
    return is_standard and (sampler.rank, sampler.num_replicas) == (rank, ranks)


class GlobalBatchSampler:
    """The batches of all ranks together. `sampler` is a standard shard, or else gives all the samples."""

    def __init__(self, sampler: Any, layout: BatchLayout, *, drop_last: bool) -> None:
        self.sampler, self.layout, self._drop_last = sampler, layout, drop_last
        self.done = 0
        """Samples to leave out of the batch that they end in, if the batch size changed in an epoch."""

    @property
    def samples(self) -> int:
        """How many an epoch has, with the padding."""
        if not isinstance(self.sampler, DistributedSampler):
            return len(self.sampler)
        whole, rest = divmod(len(self.sampler.dataset), self.layout.ranks)  # type: ignore[arg-type]
        return (whole + bool(rest and not self.sampler.drop_last)) * self.layout.ranks

    def __len__(self) -> int:
        whole, rest = divmod(self.samples, self.layout.batch)
        return whole + bool(rest and not self._drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        sampler = self.sampler
        if isinstance(sampler, DistributedSampler):
            sampler = copy.copy(sampler)
            vars(sampler).update(rank=0, num_replicas=1, num_samples=self.samples, total_size=self.samples)
        partial, done = divmod(self.done, self.layout.batch)
        for number, batch in enumerate(BatchSampler(sampler, self.layout.batch, self._drop_last)):
            yield batch[done:] if number == partial else batch
