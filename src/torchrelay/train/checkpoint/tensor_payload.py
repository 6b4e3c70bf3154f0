"""The payload of a Session's checkpoint: its state, written as `torch.distributed.checkpoint` files."""

from __future__ import annotations

import hashlib
import os
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.planner import SavePlan

from torchrelay.protocol.checkpoints import CheckpointInfo, Manifest
from torchrelay.train.checkpoint.tensor_files import (
    METADATA_FILE,
    RemoteTensorWriter,
    Shards,
    TensorWriter,
)
from torchrelay.train.runtime.digests import digest
from torchrelay.train.runtime.ranks import RankGroup, local_of
from torchrelay.train.storage.remote import Location


class StagedState(NamedTuple):
    shards: Shards
    pickles: dict[str, bytes]
    frozen: dict[FrozenParameterWriter, Shards]


def holds_tensors(checkpoint: CheckpointInfo) -> bool:
    """Return whether a Session wrote the checkpoint. A damaged one of its naming scheme counts too."""
    return bool(checkpoint.name.generation and (checkpoint.damage or checkpoint.manifest.objects))


class TensorPayload:
    def __init__(
        self, staged: StagedState, position: dict[str, Any], seed: int, notes: dict[str, Any]
    ) -> None:
        self._staged, self._position, self._seed, self._notes = staged, position, seed, notes
        self._keys: dict[str, str] = {}
        for name, data in staged.pickles.items():
            # Keyed by content, so what is equal on several ranks is written once.
            key = f"torchrelay/{hashlib.sha256(data).hexdigest()[:32]}"
            if key not in self._keys.values():
                staged.shards.add({key: torch.frombuffer(bytearray(data), dtype=torch.uint8)}, copy=False)
            self._keys[name] = key

    def write(self, ranks: RankGroup, draft: Location) -> Manifest:
        shards, _, frozen = self._staged
        objects: dict[str, list[str]] = {}
        writers: list[TensorWriter] = []

        def offer() -> Any:
            writers.append(TensorWriter(draft) if isinstance(draft, Path) else RemoteTensorWriter(draft))
            return [item for each in (shards, *frozen.values()) for item in each.items], self._keys

        def assign(offers: list[tuple[Any, ...]]) -> list[Any]:
            items, keys = zip(*offers)
            objects.update({name: [each[name] for each in keys] for name in keys[0]})
            return writers[0].plan(list(items))

        def write() -> tuple[list[Any], dict[str, str]]:
            results, files = writers[0].write(_part_of(plan, shards), shards)
            fingerprints = {file: writers[0].fingerprint(file) for file in files}
            for file, each in frozen.items():
                more, fingerprint = file.write(writers[0], _part_of(plan, each), each, draft)
                results, fingerprints = results + more, {**fingerprints, **fingerprint}
            return results, fingerprints

        def finish(written: list[tuple[list[Any], dict[str, str]]]) -> Manifest:
            writers[0].finish([results for results, _ in written])
            files = {file: value for _, each in written for file, value in each.items()}
            files[METADATA_FILE] = writers[0].fingerprint(METADATA_FILE)
            return Manifest(
                seed=self._seed, position=self._position, objects=objects, files=files, notes=self._notes
            )

        plan = ranks.scatter(offer, assign)
        return ranks.gather_and_broadcast(write, finish)


def _part_of(plan: SavePlan, shards: Shards) -> SavePlan:
    indexes = {item.index for item in shards.items}
    return replace(plan, items=[item for item in plan.items if item.index in indexes])


class _FrozenCopy(NamedTuple):
    link: Path
    """In the lease's work directory, where pruning does not reach it."""
    file: str
    fingerprint: str
    results: list[Any]


class FrozenParameterWriter:
    """Writes this rank's share of one module's frozen parameters, such as a LoRA base, only when they change.

    Later checkpoints get the file by a hard link, so every checkpoint is still whole. Two copies take turns,
    since damage to a single one would be damage to all checkpoints.
    """

    def __init__(self, number: int, keep: int | None) -> None:
        self._number, self._copies = number, 1 if keep == 1 else 2
        self._written: deque[_FrozenCopy] = deque()
        self._digest = b""

    def stage(self, tensors: dict[str, Any]) -> Shards:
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
                self._written.append(_FrozenCopy(link, file, fingerprint, results))
        return results, {file: fingerprint}

    def close(self) -> None:
        while self._written:
            with suppress(OSError):
                self._written.pop().link.unlink()
