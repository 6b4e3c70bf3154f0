"""From the script's objects to a snapshot, and back from a checkpoint.

An object's state is split in two. Tensors that are sharded, or common to all ranks, are stored once under a
key such as `model.0.weight`. The rest is pickled by each rank, with a marker where each of those was.
"""

from __future__ import annotations

import copy
import io
from importlib import import_module
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchrelay.train.checkpoint.stateful import Kept, Route, keep
from torchrelay.train.checkpoint.tensor_files import Reader, Shards
from torchrelay.train.errors import SessionError
from torchrelay.train.runtime.rng import RandomState

RANDOM = "torchrelay/random"
_MARKER = "torchrelay/tensor"


class Snapshot(NamedTuple):
    shards: Shards
    pickles: dict[str, bytes]
    shapes: dict[str, tuple[int, ...]]
    """Of every tensor that has a key, whichever rank writes it."""


class State:
    def __init__(self, objects: dict[str, object]) -> None:
        self._kept = {name: keep(name, value) for name, value in objects.items() if value is not None}
        modules = [value for value in objects.values() if isinstance(value, nn.Module)]
        self.replicas = [
            each for top in modules for each in top.modules() if isinstance(each, DistributedDataParallel)
        ]
        self.device = next((each.device for module in modules for each in module.parameters()), None)
        # A script may put its model on a GPU without making that the current one.
        self._gpu = self.device if self.device and self.device.type == "cuda" else torch.device("cuda")
        self.random = self._kept[RANDOM] = Kept(RandomState(self._gpu))
        self.names = list(self._kept)

    def rehearse(self) -> dict[str, tuple[int, ...]]:
        """Find what cannot be pickled now, and not when the job is evicted. Returns a snapshot's shapes."""
        shapes = {}
        for name in self.names:
            skeleton, tensors = self._split(name)
            _pickle(name, skeleton)
            shapes.update({_key(name, route): tuple(each.shape) for route, each in tensors.items()})
        return shapes

    def snapshot(self, rank: int, world_size: int) -> Snapshot:
        """Each rank copies its shards and its share of what DDP keeps equal. Rank 0 copies the rest."""
        equal = {id(each) for replica in self.replicas for each in replica.parameters()}
        pickles, shapes, own, shared_out = {}, {}, {}, {}
        for name, kept in self._kept.items():
            skeleton, tensors = self._split(name)
            pickles[name] = _pickle(name, skeleton)
            parameters = kept.parameters()
            for route, tensor in tensors.items():
                key = _key(name, route)
                shapes[key] = tuple(tensor.shape)
                if not _is_sharded(tensor) and id(parameters.get(route[:2])) in equal:
                    shared_out[key] = tensor
                elif _is_sharded(tensor) or rank == 0:
                    own[key] = tensor
        owners = share_out({key: each.nbytes for key, each in shared_out.items()}, world_size)
        own.update({key: each for key, each in shared_out.items() if owners[key] == rank})
        shards = Shards()
        shards.add(own)
        return Snapshot(shards, pickles, shapes)

    def restore(self, name: str, pickled: bytearray, reader: Reader) -> None:
        live, parameters = self._split(name)[1], self._kept[name].parameters()
        targets = {}

        def place(route: Route, value: Any) -> Any:
            if not _is_marker(value):
                return value
            if "data" in value:
                on_gpu = value["device"] == "cuda" and torch.cuda.is_available()
                return value["data"].to(self._gpu if on_gpu else "cpu")
            key = value[_MARKER]
            models = [each for each in (live.get(route), parameters.get(route[:2])) if each is not None]
            targets[key] = _target(*reader.describe(key), models, value["sharded_by"])
            return targets[key]

        state = _map(torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=False), place)
        reader.fill(targets)
        self._kept[name].set(state)

    def _split(self, name: str) -> tuple[Any, dict[Route, torch.Tensor]]:
        kept, tensors = self._kept[name], {}

        def lift(route: Route, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if _is_sharded(value) or (kept.common and value.layout == torch.strided):
                tensors[route] = value.detach()
                dimensions = [getattr(each, "dim", None) for each in getattr(value, "placements", ())]
                return {_MARKER: _key(name, route), "sharded_by": dimensions}
            # With no device index, ranks that hold equal values write equal bytes.
            data = value.detach().to("cpu", copy=True)
            return {_MARKER: None, "data": data, "device": "cuda" if value.is_cuda else "cpu"}

        return _map(kept.get(), lift), tensors


def require_alike(outlines: Sequence[object]) -> None:
    if any(each != outlines[0] for each in outlines):
        raise SessionError("the ranks must take the same steps, and keep objects of the same shapes")


def share_out(sizes: dict[str, int], world_size: int) -> dict[str, int]:
    """A rank for each key, about evenly by size. Every rank comes to the same answer by itself."""
    loads, owners = [0] * world_size, {}
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        owners[key] = loads.index(min(loads))
        loads[owners[key]] += sizes[key]
    return owners


def _target(shape: torch.Size, dtype: torch.dtype, models: list[Any], sharded_by: list[int | None]) -> Any:
    """Where to read a tensor to: `models` are the live one and its parameter, where there are such.

    A new optimizer has no state yet. Stepping it to get some would invent state for unused parameters.
    """
    if models and models[0].shape == shape:
        model = models[0]
        return torch.empty_like(model, dtype=dtype) if isinstance(model, nn.Parameter) else model
    if models and sharded_by and _is_sharded(models[-1]):
        dtensor = import_module("torch.distributed.tensor")
        placements = [dtensor.Replicate() if each is None else dtensor.Shard(each) for each in sharded_by]
        return dtensor.empty(shape, dtype=dtype, device_mesh=models[-1].device_mesh, placements=placements)
    return torch.empty(shape, dtype=dtype, device="cpu")


def _map(state: Any, change: Callable[[Route, Any], Any], route: Route = ()) -> Any:
    """A copy of the containers, of the same types, with `change` applied to all else."""
    if isinstance(state, (dict, list)) and not _is_marker(state):
        changed = copy.copy(state)
        for key in state if isinstance(state, dict) else range(len(state)):
            changed[key] = _map(state[key], change, (*route, key))
        return changed
    if type(state) is tuple:
        return tuple(_map(each, change, (*route, index)) for index, each in enumerate(state))
    return change(route, state)


def _pickle(name: str, skeleton: Any) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.save(skeleton, buffer)
    except Exception as error:
        raise SessionError(f"the state of {name} cannot be saved: {error}") from error
    return buffer.getvalue()


def _key(name: str, route: Route) -> str:
    return ".".join(map(str, (name, *route)))


def _is_marker(value: object) -> bool:
    return isinstance(value, dict) and _MARKER in value


def _is_sharded(tensor: object) -> bool:
    """A DTensor, whose module has had two names."""
    return hasattr(tensor, "device_mesh")
