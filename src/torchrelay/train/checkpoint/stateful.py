"""The kinds of object that a Session can keep, each behind the same few methods."""

from __future__ import annotations

import sys
from typing import Any, Tuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchrelay.train.errors import SessionError

Route = Tuple[Any, ...]
"""The keys and indexes that lead to a value in a state."""


class Kept:
    """An object with `state_dict` and `load_state_dict`, whose state may differ from rank to rank."""

    common = False
    """Whether its tensors are the same on every rank, unless they are sharded."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def get(self) -> Any:
        return self.value.state_dict()

    def set(self, state: Any) -> None:
        self.value.load_state_dict(state)

    def parameters(self) -> dict[Route, torch.Tensor]:
        """For the start of a route, the parameter that the tensors there belong to."""
        return {}


class _Module(Kept):
    common = True

    def __init__(self, value: nn.Module) -> None:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp and any(isinstance(each, fsdp.FullyShardedDataParallel) for each in value.modules()):
            raise SessionError("FullyShardedDataParallel is not supported: use fully_shard (FSDP2) or DDP")
        # Without the wrappers' prefixes, the bare model can load the checkpoint too.
        while isinstance(value, DistributedDataParallel) or "_orig_mod" in value._modules:
            value = next(value.children())
        super().__init__(value)

    def parameters(self) -> dict[Route, torch.Tensor]:
        return {(name,): each for name, each in self.value.named_parameters(remove_duplicate=False)}


class _Optimizer(Kept):
    common = True

    def parameters(self) -> dict[Route, torch.Tensor]:
        ordered = (each for group in self.value.param_groups for each in group["params"])
        return {("state", index): each for index, each in enumerate(ordered)}


class _Generator(Kept):
    def get(self) -> Any:
        return self.value.get_state()

    def set(self, state: Any) -> None:
        self.value.set_state(state)


class _InPlace(Kept):
    """The script holds a reference to it, so it is refilled and never replaced."""

    def get(self) -> Any:
        return self.value

    def set(self, state: Any) -> None:
        if isinstance(self.value, torch.Tensor):
            self.value.detach().copy_(state)
        elif isinstance(self.value, list):
            self.value[:] = state
        else:
            self.value.clear()
            self.value.update(state)


def keep(name: str, value: object) -> Kept:
    if isinstance(value, nn.Module):
        return _Module(value)
    if isinstance(value, torch.optim.Optimizer):
        return _Optimizer(value)
    if _has_state(value):
        return Kept(value)
    if isinstance(value, torch.Generator):
        return _Generator(value)
    if isinstance(value, (dict, list, torch.Tensor)):
        _require_plain_items(name, value)
        return _InPlace(value)
    raise TypeError(
        f"Session cannot restore {name}, a {type(value).__name__}, in place: "
        "put it in a dict, or give it state_dict and load_state_dict"
    )


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _require_plain_items(name: str, container: object) -> None:
    """A container is refilled with copies, and the script would go on training the originals."""
    if not isinstance(container, (dict, list, tuple)):
        return
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        trained = isinstance(item, torch.Tensor) and item.requires_grad
        if trained or _has_state(item) or isinstance(item, torch.Generator):
            raise TypeError(
                f"Session cannot restore {name}[{key!r}], a {type(item).__name__}, in place: "
                "give it a keyword of its own"
            )
        _require_plain_items(f"{name}[{key!r}]", item)
