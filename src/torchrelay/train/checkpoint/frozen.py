"""Avoid rewriting frozen parameters that have not changed, such as the base of a LoRA model.

Each module's go in a file of their own, which later checkpoints get by a hard link. So every checkpoint is
still whole. Two copies take turns, since damage to a single one would be damage to all checkpoints.
"""

from __future__ import annotations

import os
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed.checkpoint.planner import SavePlan

from torchrelay.train.checkpoint.tensor_files import Shards, TensorWriter
from torchrelay.train.runtime.digests import digest
from torchrelay.train.runtime.parallelism import local_of
from torchrelay.train.storage.remote import Location


class _Written(NamedTuple):
    link: Path
    """In the lease's work directory, where pruning does not reach it."""
    file: str
    fingerprint: str
    results: list[Any]


class FrozenFile:
    """This rank's share of one module's frozen tensors, from save to save."""

    def __init__(self, number: int, keep: int | None) -> None:
        self._number, self._copies = number, 1 if keep == 1 else 2
        self._written: deque[_Written] = deque()
        self._digest = b""

    def snapshot(self, tensors: dict[str, Any]) -> Shards:
        """Return the shards for `write`. They are copied only if it will need the data."""
        now = digest({key: local_of(each) for key, each in tensors.items()})
        if now != self._digest:
            self.close()
        self._digest, shards = now, Shards()
        shards.add(tensors, with_data=len(self._written) < self._copies)
        return shards

    def write(
        self, writer: TensorWriter, plan: SavePlan, shards: Shards, draft: Location
    ) -> tuple[list[Any], dict[str, str]]:
        """Write or link the file. Return the writer's results, and the file's fingerprint by its name."""
        if len(self._written) == self._copies:
            self._written.rotate(-1)
            link, file, fingerprint, results = self._written[-1]
            os.link(link, str(draft / file))
            return results, {file: fingerprint}
        prefix = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}frozen{self._number}_")
        results, [file] = writer.write(replace(plan, storage_data=prefix), shards)
        fingerprint = writer.fingerprint(file)
        if isinstance(draft, Path):
            link = draft.with_name(f"{file}-{len(self._written)}")
            with suppress(OSError):  # Without hard links, every save writes it.
                os.link(draft / file, link)
                self._written.append(_Written(link, file, fingerprint, results))
        return results, {file: fingerprint}

    def close(self) -> None:
        while self._written:
            with suppress(OSError):
                self._written.pop().link.unlink()
