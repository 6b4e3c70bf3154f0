"""The entries of a Lightning checkpoint that differ by rank. Lightning itself writes only rank 0's."""

from __future__ import annotations

from typing import Any, Dict, Tuple

from torchrelay.train.errors import FolderRefused
from torchrelay.train.runtime.digests import digest
from torchrelay.train.runtime.environment import is_elastic
from torchrelay.train.runtime.ranks import RankGroup

Entries = Dict[Tuple[Any, ...], Any]
"""By their paths in the checkpoint."""

_TENSORS = ("state_dict", "optimizer_states")
_COLLECTIONS = (*_TENSORS, "callbacks", "lr_schedulers")
_LEFT_OUT = ("loops", "hyper_parameters", "datamodule_hyper_parameters")


def own_entries(trainer: Any, checkpoint: dict[str, Any], ranks: RankGroup) -> Entries:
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
            entries.update({(key, name): each for name, each in items if not _is_empty(each)})
        else:
            entries[key,] = value
    paths = ranks.scatter(
        lambda: {path: digest(value) for path, value in entries.items()},
        lambda by_rank: [[path for path in each if each[path] != by_rank[0].get(path)] for each in by_rank],
    )
    return {path: entries[path] for path in paths}


def put_back(checkpoint: dict[str, Any], entries: Entries) -> None:
    for path, value in entries.items():
        (checkpoint[path[0]] if len(path) > 1 else checkpoint)[path[-1]] = value


def own_parameters(module: Any, entries: Entries) -> list[str]:
    """Return the parameters among the entries. Unlike with buffers, rank 0's cannot stand for them."""
    return [name for name, _ in module.named_parameters() if ("state_dict", name) in entries]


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


def _is_empty(value: object) -> bool:
    return isinstance(value, dict) and not value
