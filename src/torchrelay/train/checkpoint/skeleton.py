"""Splits an object's state into tensors, which are stored by key, and a skeleton, which each rank pickles.

The skeleton has a marker where each tensor was. A key is the object's name and the way to the tensor in its
state, such as `model.0.weight`.
"""

from __future__ import annotations

import copy
import io
from importlib import import_module
from typing import Any, Callable, NamedTuple

import torch
from torch import nn

from torchrelay.train.checkpoint.stateful import KeyPath, Stateful, StateMismatch
from torchrelay.train.errors import SessionError
from torchrelay.train.runtime.digests import is_dense
from torchrelay.train.runtime.ranks import is_sharded, local_of

_MARKER = "torchrelay/tensor"


class SplitState(NamedTuple):
    skeleton: Any
    tensors: dict[str, torch.Tensor]


class LoadTarget(NamedTuple):
    """A tensor that a skeleton needs."""

    key: str
    live: Any
    """The one that the object has there now, if any."""
    parameter: Any
    sharded_by: list[int | None]

    def allocate(self, shape: torch.Size, dtype: torch.dtype) -> Any:
        """Return where to read it to: the live tensor if that fits, so that references to it hold.

        A new optimizer has no state yet. Stepping it to get some would invent state for unused parameters.
        """
        if self.live is not None and self.live.shape == shape:
            return self.live
        if self.parameter is not None and self.parameter.shape == shape:
            like = self.parameter if is_sharded(self.parameter) else self.parameter.as_subclass(torch.Tensor)
            return torch.empty_like(like.detach(), dtype=dtype)
        model = self.live if self.parameter is None else self.parameter
        if self.sharded_by and is_sharded(model):
            dtensor = import_module("torch.distributed.tensor")
            placements = [
                dtensor.Replicate() if each is None else dtensor.Shard(each) for each in self.sharded_by
            ]
            return dtensor.empty(shape, dtype=dtype, device_mesh=model.device_mesh, placements=placements)
        return torch.empty(shape, dtype=dtype, device="cpu")


def split(name: str, stateful: Stateful) -> SplitState:
    tensors = {}

    def to_marker(key_path: KeyPath, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if nn.parameter.is_lazy(value) or value.is_meta:
            raise SessionError(f"{key_of(name, key_path)} has no data yet: initialise it before the Session")
        if inner := _inner_tensors(value):
            parts = {part: to_marker((*key_path, part), each) for part, each in inner.items()}
            return {_MARKER: None, "inner": parts}
        if is_sharded(value) or (stateful.is_by_name and is_dense(value)):
            key = key_of(name, key_path)
            tensors[key] = value.detach() if is_sharded(value) else value.detach().as_subclass(torch.Tensor)
            dimensions = [getattr(each, "dim", None) for each in getattr(value, "placements", ())]
            return {_MARKER: key, "sharded_by": dimensions}
        # With no device index, ranks that hold equal values write equal bytes.
        data = value.detach().to("cpu", copy=True)
        return {_MARKER: None, "data": data, "device": "cuda" if value.is_cuda else "cpu"}

    return SplitState(_map(stateful.get(), to_marker), tensors)


def join(
    skeleton: Any, stateful: Stateful, tensor_for: Callable[[LoadTarget], Any], gpu: torch.device
) -> Any:
    """Return the state of a skeleton, with what `tensor_for` gives in place of each marker."""
    live: dict[KeyPath, Any] = {}
    parameters = stateful.parameters()

    def from_marker(key_path: KeyPath, marker: Any) -> Any:
        if not _is_marker(marker):
            return marker
        if "data" in marker:
            return _inline(marker, gpu)
        if not live:
            _map(stateful.get(), live.setdefault)
            live[()] = live.get(())
        own = live.get(key_path) if isinstance(live.get(key_path), torch.Tensor) else None
        if "inner" not in marker:
            parameter, detached = parameters.get(key_path[:2]), None if own is None else own.detach()
            return tensor_for(LoadTarget(marker[_MARKER], detached, parameter, marker["sharded_by"]))
        inner = _inner_tensors(own)
        live.update({(*key_path, part): each for part, each in inner.items()})
        for part, each in marker["inner"].items():
            if part not in inner or from_marker((*key_path, part), each).shape != inner[part].shape:
                raise StateMismatch(f"its {'.'.join(map(str, key_path))} is quantised in another way")
        return own

    return _map(skeleton, from_marker)


def join_inline(skeleton: Any, gpu: torch.device) -> Any:
    """Return the state of a skeleton that holds its tensors itself."""

    def from_marker(_: KeyPath, marker: Any) -> Any:
        if _is_marker(marker) and "data" not in marker:
            raise StateMismatch("it has sharded tensors")
        return _inline(marker, gpu) if _is_marker(marker) else marker

    return _map(skeleton, from_marker)


def dump(name: str, skeleton: Any) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.save(skeleton, buffer)
    except Exception as error:
        raise SessionError(f"the state of {name} cannot be saved: {error}") from error
    return buffer.getvalue()


def load(pickled: bytes | bytearray) -> Any:
    return torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=False)


def key_of(name: str, key_path: KeyPath) -> str:
    return ".".join(map(str, (name, *key_path)))


def _inline(marker: dict[str, Any], gpu: torch.device) -> Any:
    return marker["data"].to(gpu if marker["device"] == "cuda" and torch.cuda.is_available() else "cpu")


def _inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """Return the plain tensors that a wrapper subclass, such as a quantised weight, is made of."""
    local = local_of(tensor)
    if not hasattr(local, "__tensor_flatten__"):
        return {}
    return {name: getattr(local, name) for name in local.__tensor_flatten__()[0]}


def _map(state: Any, change: Callable[[KeyPath, Any], Any], key_path: KeyPath = ()) -> Any:
    """Return a copy of the containers, of the same types, with `change` applied to all else."""
    if isinstance(state, (dict, list)) and not _is_marker(state):
        changed = copy.copy(state)
        for key in state if isinstance(state, dict) else range(len(state)):
            changed[key] = _map(state[key], change, (*key_path, key))
        return changed
    if type(state) is tuple:
        return tuple(_map(each, change, (*key_path, index)) for index, each in enumerate(state))
    return change(key_path, state)


def _is_marker(value: object) -> bool:
    return isinstance(value, dict) and _MARKER in value
