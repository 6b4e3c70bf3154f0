"""A checkpoint's files: Lightning's own, and one for each rank with all that Lightning leaves out."""

from __future__ import annotations

import inspect
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Dict, Tuple

import torch
from torch.serialization import default_restore_location

from torchrelay.train.checkpoint.framework_files import FrameworkCheckpoints
from torchrelay.train.errors import FolderRefused
from torchrelay.train.runtime.config import is_elastic
from torchrelay.train.runtime.digests import digest
from torchrelay.train.runtime.patching import Patches
from torchrelay.train.runtime.ranks import RankGroup
from torchrelay.train.snapshots.frameworks import SHARDED, FrameworkSnapshots, own_method

FILE = "lightning.ckpt"

_found_files: set[Path] = set()

Entries = Dict[Tuple[Any, ...], Any]
"""Entries of a Lightning checkpoint, by their paths in it."""

_TENSORS = ("state_dict", "optimizer_states")
_COLLECTIONS = (*_TENSORS, "callbacks", "lr_schedulers")
_LEFT_OUT = ("loops", "hyper_parameters", "datamodule_hyper_parameters")


def is_finished(checkpoint: Path) -> bool:
    return zipfile.is_zipfile(checkpoint / FILE)  # torch.save writes a zip's index last.


def newest_file_in(folder: Path) -> str | None:
    """Return the newest whole `.ckpt` file that Lightning itself has left in a directory."""
    whole = filter(zipfile.is_zipfile, folder.glob("*.ckpt"))
    if newest := max(whole, key=lambda file: file.stat().st_mtime_ns, default=None):
        _found_files.add(newest)
    return str(newest) if newest else None


def write_checkpoint(trainer: Any, draft: Path, state: dict[str, Any], ranks: RankGroup) -> None:
    """Write Lightning's checkpoint and this rank's `state`. It is a collective."""
    entries = {}

    def dump(method: Callable[..., Any], *arguments: Any) -> Any:
        checkpoint = method(*arguments)
        entries.update(_entries_unlike_rank0s(trainer, checkpoint, ranks))
        return checkpoint

    with Patches() as patches:
        patches.wrap(trainer._checkpoint_connector, dump_checkpoint=dump)
        trainer.save_checkpoint(draft / FILE, weights_only=False)
    # Unlike with buffers, rank 0's cannot stand for parameters that differ by rank.
    parameters = trainer.lightning_module.named_parameters()
    names = [name for name, _ in parameters if ("state_dict", name) in entries]
    own = ranks.gather_and_broadcast(lambda: names, lambda lists: max(lists, key=len))
    whole = {**state, "ranks": ranks.size, "entries": entries, "own_parameters": own}
    ranks.run_on_all(lambda: torch.save(whole, _rank_file(draft, ranks.rank)))


def start_snapshots(trainer: Any, snapshots: FrameworkSnapshots) -> None:
    """Start them, or say why there are none. It is a collective."""
    module, strategy = trainer.lightning_module, trainer.strategy
    methods = [(each, "on_save_checkpoint") for each in (module, *trainer.callbacks)]
    methods += [(each, "save_checkpoint") for each in (trainer, strategy, strategy.checkpoint_io)]
    snapshots.start(
        module.parameters(),
        obstacle="" if strategy.lightning_restore_optimizer else SHARDED,
        own_code=own_method(methods, ("lightning", "pytorch_lightning", "lightning_fabric")),
    )


class SavedCheckpoint:
    """The checkpoint that a `fit` resumes from."""

    def __init__(
        self, path: str, place: str, ranks: RankGroup, device: torch.device, *, is_committed: bool
    ) -> None:
        self.path, self.place, self._ranks, self.is_committed = path, place, ranks, is_committed
        self.directory = Path(path).parent
        self.state: dict[str, Any] = {}
        """This rank's state, or after a resize rank 0's. Empty if Lightning's file is all there is."""
        self.saved_ranks: int | None = None
        """The size that it was saved at, if that is not the present one."""
        if is_committed and ranks.run_on_rank0(_rank_file(self.directory, 0).exists):
            size = ranks.run_on_rank0(lambda: self._read(0)["ranks"])
            self.saved_ranks = None if size == ranks.size else size
            self.state = self._read(0 if self.saved_ranks else ranks.rank, str(device))

    @classmethod
    def choose(
        cls, checkpoints: FrameworkCheckpoints, requested: Any, device: torch.device
    ) -> SavedCheckpoint | None:
        """Have the manager choose. It is a collective.

        `requested` is the script's `ckpt_path`, which holds only until the run has a checkpoint of its own.
        """
        manager, path = checkpoints.manager, Path(requested or "")
        is_file = bool(requested) and not (path.name == FILE and path.parent.name.startswith("checkpoint-"))
        is_file = is_file and not (manager.options.fresh or manager.options.resume_from)
        # What `last_checkpoint` or "last" has found is a mere fallback. Any other file begins a new training.
        if is_file and path not in _found_files and not path.name.startswith("last"):
            manager.options = replace(manager.options, fresh=True)
        if directory := checkpoints.load(path.parent if path.name == FILE and not is_file else None):
            location = f"{manager.last_location}/{FILE}"
            return cls(str(directory / FILE), location, manager.ranks, device, is_committed=True)
        if is_file:
            return cls(str(requested), str(requested), manager.ranks, device, is_committed=False)
        return None

    def load(self, connector: Any, weights_only: bool | None) -> None:
        """Have Lightning read its file, and put this rank's own entries in."""
        options = {}
        if "weights_only" in inspect.signature(connector.resume_start).parameters:
            # From 2.6 on Lightning would save hyperparameters, such as a Path, that it then refuses to load.
            options["weights_only"] = False if weights_only is None and self.is_committed else weights_only
        connector.resume_start(self.path, **options)
        checkpoint = connector._loaded_checkpoint
        for path, value in self.state.get("entries", {}).items():
            (checkpoint[path[0]] if len(path) > 1 else checkpoint)[path[-1]] = value

    def of_all_ranks(self, key: str) -> list[Any]:
        """Return a part of every saved rank's state. It is a collective."""
        return self._ranks.run_on_rank0(
            lambda: [self._read(rank)[key] for rank in range(self.state["ranks"])]
        )

    def _read(self, rank: int, device: str = "cpu") -> dict[str, Any]:
        def place(storage: Any, saved_on: str) -> Any:
            return default_restore_location(storage, "cpu" if saved_on == "cpu" else device)  # type: ignore[no-untyped-call]

        return dict(torch.load(_rank_file(self.directory, rank), map_location=place, weights_only=False))


def _rank_file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"rank-{rank}.pt"


def _entries_unlike_rank0s(trainer: Any, checkpoint: dict[str, Any], ranks: RankGroup) -> Entries:
    """Return the entries of this rank's checkpoint that differ from rank 0's. It is a collective."""
    if ranks.size == 1:
        return {}
    is_sharded = not trainer.strategy.lightning_restore_optimizer  # Such a strategy saves every rank's.
    entries: Entries = {}
    for key, value in checkpoint.items():
        if key in _LEFT_OUT or (is_sharded and key in _TENSORS):
            continue
        if key in _COLLECTIONS:
            items = enumerate(value) if isinstance(value, list) else value.items()
            # ZeroRedundancyOptimizer gathers its state on rank 0, and leaves the others' empty.
            entries.update({(key, name): each for name, each in items if not isinstance(each, dict) or each})
        else:
            entries[key,] = value
    paths = ranks.scatter(
        lambda: {path: digest(value) for path, value in entries.items()},
        lambda by_rank: [[path for path in each if each[path] != by_rank[0].get(path)] for each in by_rank],
    )
    return {path: entries[path] for path in paths}


def require_resizable(trainer: Any, saved_ranks: int | None, own: list[str]) -> None:
    """Refuse a size that may change, or has, if each rank's state cannot be shared out again."""
    module = trainer.lightning_module
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    own = own or [name for name, _ in module.named_parameters() if name in ignored]
    if getattr(trainer.strategy, "strategy_name", "") == "deepspeed":
        cause = "DeepSpeed cannot load its checkpoints at another size"
    elif own:
        cause = f"each rank has its own {own[0]}, which cannot be shared out at another size"
    else:
        return
    if is_elastic():
        raise FolderRefused(f"{cause}, and this job is elastic: give it a fixed number of workers")
    if saved_ranks:
        raise FolderRefused(f"{cause}: run it with {saved_ranks} ranks, or use --fresh to start anew")
