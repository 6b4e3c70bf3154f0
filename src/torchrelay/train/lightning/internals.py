"""The private parts of Lightning that the callback depends on."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from types import FrameType
from typing import Any

from torchrelay.train.checkpoint.plain_state import Owners
from torchrelay.train.errors import SessionError

# Each package takes only its own callbacks, so follow the script.
_IS_UNIFIED = "lightning" in sys.modules or (
    "pytorch_lightning" not in sys.modules and find_spec("lightning")
)
pl: Any = import_module("lightning.pytorch" if _IS_UNIFIED else "pytorch_lightning")

_OLDEST, _NEWEST = (2, 5), (2, 6)
_OF_TRAINER = {
    "_accelerator_connector": "is_distributed use_distributed_sampler",
    "_checkpoint_connector": "_loaded_checkpoint _restore_modules_and_callbacks dump_checkpoint resume_start "
    "resume_end restore_optimizers_and_schedulers restore_precision_plugin_state "
    "restore_training_state restore_model restore_datamodule restore_callbacks",
    "_data_connector": "_prepare_dataloader",
    "_logger_connector": "_callback_metrics log_metrics",
    "_signal_connector": "_sigterm_notifier_fn",
    "fit_loop": "_combined_loader _combined_loader_states_to_load _data_fetcher _last_train_dl_reload_epoch "
    "_load_combined_loader_states epoch_progress on_advance_end on_advance_start on_iteration_done "
    "on_run_end on_run_start run setup_data",
    "fit_loop.epoch_loop": "_accumulated_batches_reached _batches_that_stepped _results advance "
    "_num_ready_batches_reached "
    "automatic_optimization.optim_progress batch_progress on_run_start scheduler_progress "
    "val_loop._restarting",
}
_OF_PACKAGE = {
    "trainer.connectors.data_connector": "DistributedSamplerWrapper _get_distributed_sampler "
    "_parse_num_batches",
    "trainer.connectors.logger_connector.result": "_Metadata _ResultMetric _Sync",
    "strategies.launchers": "_MultiProcessingLauncher",
}


def require_private_names(trainer: Any) -> None:
    """Refuse a version of Lightning that is too old, or that lacks a name which the callback uses."""
    if tuple(map(int, pl.__version__.split(".")[:2])) < _OLDEST:
        raise _unsupported("is too old")
    for root, table in ((trainer, _OF_TRAINER), (pl, _OF_PACKAGE)):
        for path in (f"{owner}.{name}" for owner, names in table.items() for name in names.split()):
            try:
                attrgetter(path)(root)
            except AttributeError:
                raise _unsupported(f"has no {path}") from None


def requested_checkpoint(trainer: Any) -> Any:
    """Return the `ckpt_path` of the running `fit`.

    The Trainer shows it only once it loads, and a sharded strategy may have built its loaders by then.
    """
    frame: FrameType | None = sys._getframe()
    while frame:
        names = frame.f_locals if frame.f_code.co_name == "_run" else {}
        if names.get("self") is trainer and "ckpt_path" in names:
            return names["ckpt_path"]
        frame = frame.f_back
    raise _unsupported("has no Trainer._run(ckpt_path)")


def unsaved_objects(trainer: Any) -> Owners:
    """Return for a `PlainState` the module, and the script's callbacks that have no `state_dict`."""
    inherited = {*vars(pl.LightningModule()), "_hparams", "_hparams_initial"}
    module = (trainer.lightning_module, lambda name: name not in inherited)
    callbacks = enumerate(filter(_is_unsaved, trainer.callbacks))
    return {"": module, **{f"{each.state_key} {number}": (each, bool) for number, each in callbacks}}


def _is_unsaved(callback: Any) -> bool:
    classes = [each for each in type(callback).__mro__ if each is not pl.Callback]
    is_lightnings = any(each.__module__.startswith(f"{pl.__name__}.") for each in classes)
    return not is_lightnings and type(callback).state_dict is pl.Callback.state_dict


def _unsupported(fault: str) -> SessionError:
    oldest, newest = (".".join(map(str, each)) for each in (_OLDEST, _NEWEST))
    return SessionError(
        f"Lightning {pl.__version__} {fault}, so the callback cannot resume it: "
        f"install a version from {oldest} to {newest}"
    )
