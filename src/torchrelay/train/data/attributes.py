"""State that a sampler, stream or loader keeps in its attributes: generators, counters and shuffled lists.

Few have a `state_dict`, yet many give another order in each epoch by such means. A resumed script makes them
anew, so what has changed in them is saved and put back.
"""

from __future__ import annotations

import copy
import sys
from types import FunctionType, ModuleType
from typing import Any, Iterator, NamedTuple, Tuple

import torch

from torchrelay.train.runtime.digests import digest
from torchrelay.train.runtime.rng import generator_state, is_generator, set_generator_state

Path = Tuple[Any, ...]

_DEPTH = 5
_MAX_CHILDREN = 64
_MAX_ELEMENTS = 100_000
_SCALARS = {bool, int, float, str, type(None)}


class Attribute(NamedTuple):
    kind: str
    """`generator`, `value`, or `other` for what cannot be saved."""
    value: Any
    """The generator's state, a copy, or the other's `id`."""

    def equals(self, other: Attribute | None) -> bool:
        return other is not None and self.kind == other.kind and digest(self.value) == digest(other.value)


def read_attributes(source: object) -> dict[Path, Attribute]:
    return {path: _attribute(value) for path, _, value in _walk(source)}


def write_attributes(source: object, attributes: dict[Path, Attribute]) -> None:
    for path, fields, value in list(_walk(source)) if attributes else ():
        saved = attributes.get(path)
        if saved is None or saved.kind == "other" or saved.equals(_attribute(value)):
            continue
        if saved.kind == "generator":
            if is_generator(value):
                set_generator_state(value, saved.value)
        elif isinstance(value, list) and isinstance(saved.value, list):
            value[:] = saved.value
        elif not isinstance(fields, tuple):
            fields[path[-1]] = copy.deepcopy(saved.value)


def changed_attributes(before: dict[Path, Attribute], after: dict[Path, Attribute]) -> dict[Path, Attribute]:
    """Return what differs in `after`, and can be put back safely.

    If something that cannot be saved has changed in an object, such as an open file, its other attributes may
    describe that, and only its generators and epoch count.
    """
    changed = {path: each for path, each in after.items() if not each.equals(before.get(path))}
    caching = {path[:-1] for path, each in changed.items() if each.kind == "other"}
    return {
        path: each
        for path, each in changed.items()
        if each.kind == "generator"
        or (each.kind == "value" and (path[:-1] not in caching or "epoch" in str(path[-1])))
    }


def has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def generators_in(source: object) -> list[Any]:
    return [value for _, _, value in _walk(source) if is_generator(value)]


def _attribute(value: Any) -> Attribute:
    if is_generator(value):
        return Attribute("generator", generator_state(value))
    if not _is_value(value):
        return Attribute("other", id(value))
    return Attribute("value", value.clone() if isinstance(value, torch.Tensor) else copy.copy(value))


def _is_value(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if isinstance(value, torch.Tensor):
        return value.device.type == "cpu" and not value.requires_grad and value.numel() <= _MAX_ELEMENTS
    if numpy and type(value) is numpy.ndarray:
        return bool(value.dtype != object and value.size <= _MAX_ELEMENTS)
    if isinstance(value, (list, tuple)):
        return len(value) <= _MAX_ELEMENTS and set(map(type, value)) <= _SCALARS
    return type(value) in _SCALARS


def _walk(owner: Any, path: Path = (), seen: set[int] | None = None) -> Iterator[tuple[Path, Any, Any]]:
    """Yield the path of each attribute, at any depth, with the dict or list that holds it and its value."""
    seen = set() if seen is None else seen
    fields = owner if isinstance(owner, (dict, list, tuple)) else getattr(owner, "__dict__", None)
    is_code = isinstance(owner, (type, ModuleType, FunctionType))
    if not fields or len(fields) > _MAX_CHILDREN or len(path) >= _DEPTH or id(owner) in seen or is_code:
        return
    seen.add(id(owner))
    for key, value in list(fields.items() if isinstance(fields, dict) else enumerate(fields)):
        if type(key) not in _SCALARS or key == "_iterator":  # A DataLoader's, which is made anew.
            continue
        yield (*path, key), fields, value
        if not (is_generator(value) or isinstance(value, torch.Tensor) or _is_value(value)):
            yield from _walk(value, (*path, key), seen)
