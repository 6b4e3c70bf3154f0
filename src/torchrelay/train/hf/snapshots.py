"""Whether a Trainer's save can serve as a snapshot, and how to take one that the training does not notice."""

from __future__ import annotations

from contextlib import contextmanager
from copy import deepcopy
from typing import Any, Iterator

import transformers

from torchrelay.train.runtime.patching import Patches
from torchrelay.train.snapshots.frameworks import SHARDED, FrameworkSnapshots, own_method

_SAVE_METHODS = ("_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler")
_CHANGED_BY_A_SAVE = ("best_model_checkpoint", "stateful_callbacks", "total_flos")


def start_snapshots(trainer: Any, snapshots: FrameworkSnapshots) -> None:
    """Start them, or say why there are none. It is a collective."""
    model = trainer.model
    has_adapters = bool(getattr(model, "peft_config", None))
    methods = [*((trainer, name) for name in _SAVE_METHODS), (model, "save_pretrained")]
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    snapshots.start(
        (each for each in model.parameters() if each.requires_grad or not has_adapters),
        obstacle=SHARDED if is_sharded else "",
        own_code=own_method(methods, ("transformers", "trl", "peft")),
    )


@contextmanager
def leaving_no_trace(trainer: Any) -> Iterator[None]:
    """Undo what a save in the block changes in the Trainer, and hold back its progress bars and log lines."""
    with Patches() as patches:
        patches.set(
            trainer.state, **{name: deepcopy(getattr(trainer.state, name)) for name in _CHANGED_BY_A_SAVE}
        )
        patches.set(trainer, current_flos=trainer.current_flos)
        patches.set(transformers.logging, _tqdm_active=False)
        patches.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        yield
