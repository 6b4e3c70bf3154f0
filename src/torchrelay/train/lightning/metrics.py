"""An epoch's running metrics, which Lightning's checkpoints leave out.

Early stopping, a plateau scheduler or `ModelCheckpoint` may go by them, so they decide how a training ends.
"""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import fields
from functools import reduce
from typing import Any, Iterator, Sequence

import torch
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from torchrelay.train.lightning.internals import pl


class RunningMetrics:
    """What `self.log(on_epoch=True)` has summed, the module's TorchMetrics, and the last logged values."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self._carried: dict[str, dict[str, Any]] = {}
        """Sums from before the resume, each until its name is logged again."""

    def state_dict(self) -> dict[str, Any]:
        sums = {
            key: _sum_of(each)
            for key, each in self._results.items()
            if each.is_tensor and each.meta.on_epoch and not each.has_reset
        }
        objects = {
            name: {key: getattr(each, key) for key in (*each._defaults, "_update_count")}
            for name, each in self._trainer.lightning_module.named_modules()
            if isinstance(each, Metric) and each._update_count
        }
        last = dict(self._trainer._logger_connector._callback_metrics)
        return {"sums": {**self._carried, **sums}, "objects": objects, "last": last}

    def load_last_values(self, state: dict[str, Any]) -> None:
        device = self._trainer.strategy.root_device
        last = {name: value.to(device) for name, value in state["last"].items()}
        self._trainer._logger_connector._callback_metrics.update(last)

    def load(self, states: Sequence[dict[str, Any]], first: dict[str, Any]) -> None:
        """Take over the states of some ranks, which after a resize may be several or none.

        `first` is rank 0's. Every rank must have each name, since to compute one may be a collective.
        """
        for key in {key: None for each in (first, *states) for key in each["sums"]}:
            if key not in self._results:  # Otherwise a hook has just logged it again.
                sums = [each["sums"][key] for each in states if key in each["sums"]]
                self._carried[key] = reduce(_add, sums) if sums else _emptied(first["sums"][key])
        for name, metric in self._trainer.lightning_module.named_modules():
            if parts := [each["objects"][name] for each in states if name in each["objects"]]:
                _load_metric(metric, parts)

    def add_carried(self) -> None:
        """Add the sums whose names have been logged again. Lightning resets each when it first is."""
        for key in [key for key in self._carried if key in self._results]:
            result = self._results[key]
            _set_sum(result, _add(_sum_of(result), self._carried.pop(key)))

    @contextmanager
    def completed(self) -> Iterator[None]:
        """For an epoch's end, also supply the sums whose names were not logged since the resume."""
        self.add_carried()
        module, carried, self._carried = pl.trainer.connectors.logger_connector.result, self._carried, {}
        for key, saved in carried.items():
            meta = module._Metadata(**saved["meta"])
            meta.sync = module._Sync(self._trainer.strategy.reduce, **saved["sync"])
            self._results[key] = module._ResultMetric(meta, True).to(self._trainer.strategy.root_device)
            _set_sum(self._results[key], saved)
        for each in self._results.values():
            # Lightning averages the ranks' counts in their own type, and an integer would be rounded down.
            if each.is_tensor and each.meta.is_mean_reduction:
                each.cumulated_batch_size = each.cumulated_batch_size.to(each.value.dtype)
        yield
        for key in carried:
            del self._results[key]


def _sum_of(result: Any) -> dict[str, Any]:
    meta = result.meta
    return {
        "meta": {each.name: getattr(meta, each.name) for each in fields(meta) if each.name != "_sync"},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "value": result.value.detach(),
        "count": int(result.cumulated_batch_size) if meta.is_mean_reduction else 0,
    }


def _set_sum(result: Any, total: dict[str, Any]) -> None:
    result.value, result._computed = total["value"].to(result.value.device), None
    result._update_count += 1
    if result.meta.is_mean_reduction:
        result.cumulated_batch_size = torch.tensor(total["count"], device=result.value.device)


def _add(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    combine = {"max": torch.maximum, "min": torch.minimum}.get(one["meta"]["reduce_fx"].__name__, torch.add)
    value = combine(one["value"], other["value"].to(one["value"].device))
    return {**one, "value": value, "count": one["count"] + other["count"]}


def _emptied(total: dict[str, Any]) -> dict[str, Any]:
    """Return a sum that changes no other. An extreme of the same epoch does not."""
    is_extreme = total["meta"]["reduce_fx"].__name__ in ("max", "min")
    return total if is_extreme else {**total, "value": torch.zeros_like(total["value"]), "count": 0}


def _load_metric(metric: Any, parts: list[dict[str, Any]]) -> None:
    for key, combine in metric._reductions.items():
        values = [each[key] for each in parts]
        if isinstance(values[0], list):
            items = [item for each in values for item in each]
            value: Any = [each.to(metric.device) if torch.is_tensor(each) else each for each in items]
        elif len(values) == 1 or combine is None:
            value = values[0].to(metric.device)
        else:
            value = combine(values if combine is dim_zero_cat else torch.stack(values)).to(metric.device)
        setattr(metric, key, value)
    metric._update_count, metric._computed = sum(each["_update_count"] for each in parts), None
