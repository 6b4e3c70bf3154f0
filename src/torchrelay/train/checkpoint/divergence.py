"""Keeps parameters that have become NaN or infinite out of checkpoints."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable

import torch

from torchrelay.train.errors import Diverged
from torchrelay.train.runtime.ranks import RankGroup, local_of

Parameters = Callable[[], Iterable["tuple[str, torch.Tensor]"]]

_FINITE, _MASKED, _OVERFLOWED, _NAN = range(4)


class NonFiniteCheck:
    """Detects trained parameters that have become non-finite since its creation.

    So a mask of `-inf` is no divergence. Nor is a gradient scaler's skipped step, which changes no parameter.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._parameters, self._before = parameters, _severities(parameters())

    def require_finite(self, step: int, ranks: RankGroup) -> None:
        """Raise Diverged on every rank if a parameter is worse on any. It is a collective."""

        def find() -> str:
            now = _severities((name, each) for name, each in self._parameters() if each.requires_grad)
            return next((name for name in now if now[name] > self._before.get(name, _MASKED)), "")

        if name := ranks.gather_and_broadcast(find, lambda found: next(filter(None, found), "")):
            raise Diverged(
                f"{name} is not finite at step {step}, so no checkpoint was saved: lower the learning rate, "
                "clip the gradients, or look for a bad batch"
            )


def _severities(parameters: Iterable[tuple[str, Any]]) -> dict[str, int]:
    extremes = {}
    for name, parameter in parameters:
        tensor = local_of(parameter.detach())
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
        if is_plain and tensor.is_floating_point() and tensor.numel():
            extremes[name] = torch.aminmax(tensor.float() if tensor.element_size() == 1 else tensor)
    # Only now read, so that a GPU is waited for once.
    return {name: _severity(float(low), float(high)) for name, (low, high) in extremes.items()}


def _severity(lowest: float, highest: float) -> int:
    if math.isnan(lowest) or math.isnan(highest):
        return _NAN
    return _OVERFLOWED if highest == math.inf else _MASKED if lowest == -math.inf else _FINITE
