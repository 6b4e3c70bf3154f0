"""Save the state of `ModelCheckpoint`, `EarlyStopping` and `Timer` that their own `state_dict` leaves out."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from torchrelay.train.lightning.internals import pl

_UNSAVED = (
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
    "current_score",
)


class Monitors:
    """Tracks those callbacks. Create it before `ModelCheckpoint.setup` gives each a default `dirpath`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._savers = self._of_kind(pl.callbacks.ModelCheckpoint)
        self._without_dirpath = [each for each in self._savers if each.dirpath is None]
        self._patience = [(each, each.patience) for each in self._of_kind(pl.callbacks.EarlyStopping)]

    def state_dict(self) -> dict[str, Any]:
        savers = {
            each.state_key: {name: getattr(each, name) for name in _UNSAVED if hasattr(each, name)}
            for each in self._savers
        }
        return {"savers": savers, "should_stop": self._trainer.should_stop, "is_out_of_time": self._is_late()}

    def load_decision(self, state: dict[str, Any]) -> None:
        """Stop if that had been decided, unless for a `max_time` that has been raised since."""
        self._trainer.should_stop = state["should_stop"] and not (
            state["is_out_of_time"] and not self._is_late()
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the saved state, after the callbacks have loaded their own."""
        for each in self._savers:
            vars(each).update(state["savers"].get(each.state_key, {}))
        for each, patience in self._patience:  # A setting, which its state overwrites.
            each.patience = patience

    def keep_directories(self, checkpoint: dict[str, Any], *, even_if_given: bool) -> None:
        """Go on in the saved `dirpath`, since in another `ModelCheckpoint` forgets its best.

        By default it has the logger's version in it, which is another in every attempt.
        """
        for each in self._savers if even_if_given else self._without_dirpath:
            each.dirpath = (
                checkpoint.get("callbacks", {}).get(each.state_key, {}).get("dirpath", each.dirpath)
            )

    def save_best(self, draft: Path) -> None:
        """Copy each best model into a checkpoint. Its file may die with the pod, or be replaced later."""
        for best, copy in self._best_files(draft):
            if best.is_file():
                shutil.copyfile(best, copy)

    def restore_best(self, checkpoint: Path) -> None:
        for best, copy in self._best_files(checkpoint):
            if copy.is_file() and not best.exists():
                best.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(copy, partial := best.with_name(f".{best.name}.partial"))
                partial.rename(best)

    def _best_files(self, checkpoint: Path) -> list[tuple[Path, Path]]:
        return [
            (Path(each.best_model_path), checkpoint / f"best-{number}.ckpt")
            for number, each in enumerate(self._savers if self._trainer.is_global_zero else ())
            if each.monitor and each.best_model_path and "://" not in each.best_model_path
        ]

    def _is_late(self) -> bool:
        left = [each.time_remaining() for each in self._of_kind(pl.callbacks.Timer)]
        return bool(self._trainer.strategy.broadcast(any(each is not None and each <= 0 for each in left)))

    def _of_kind(self, kind: type) -> list[Any]:
        return [each for each in self._trainer.callbacks if isinstance(each, kind)]
