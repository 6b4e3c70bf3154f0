"""The payload of a Session's checkpoint: a snapshot, written as `torch.distributed.checkpoint` files."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.planner import SavePlan

from torchrelay.protocol.checkpoints import CheckpointInfo, Manifest
from torchrelay.train.checkpoint.remote_tensor_files import RemoteFileReader, RemoteTensorWriter
from torchrelay.train.checkpoint.state import StateSnapshot
from torchrelay.train.checkpoint.tensor_files import METADATA_FILE, Shards, TensorReader, TensorWriter
from torchrelay.train.runtime.ranks import RankGroup
from torchrelay.train.storage.remote import Location


def holds_tensors(checkpoint: CheckpointInfo) -> bool:
    """Return whether it is a Session's, or may have been."""
    return bool(checkpoint.name.generation and (checkpoint.damage or checkpoint.manifest.objects))


def reader_of(checkpoint: Location) -> TensorReader:
    return TensorReader(
        FileSystemReader(checkpoint) if isinstance(checkpoint, Path) else RemoteFileReader(checkpoint)
    )


class TensorPayload:
    def __init__(
        self, snapshot: StateSnapshot, position: dict[str, Any], seed: int, notes: dict[str, Any]
    ) -> None:
        self._snapshot, self._position, self._seed, self._notes = snapshot, position, seed, notes
        self._keys: dict[str, str] = {}
        for name, data in snapshot.pickles.items():
            # Keyed by content, so what is equal on several ranks is written once.
            key = f"torchrelay/{hashlib.sha256(data).hexdigest()[:32]}"
            if key not in self._keys.values():
                snapshot.shards.add({key: torch.frombuffer(bytearray(data), dtype=torch.uint8)}, copy=False)
            self._keys[name] = key

    def write(self, ranks: RankGroup, draft: Location) -> Manifest:
        shards, _, frozen = self._snapshot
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
