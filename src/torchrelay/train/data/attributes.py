"""State that a sampler, stream or loader keeps in its attributes: generators, counters and shuffled lists.

Few have a `state_dict`, yet many give another order in each epoch by such means. A resumed script makes them
anew, so what has changed in them is saved and put back.
"""

from __future__ import annotations

import copy
import sys
from contextlib import contextmanager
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


class SourceHistory:
    """How the attributes of one loop's source have changed from epoch to epoch.

    Whether the next pass finds the source as the last one left it shows only when it begins, since the script
    may reseed it or make a new one. So a checkpoint is exact from inside a pass. One from between passes puts
    back only generators, epoch counters and orders that the script has not been seen to reset.
    """

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self._saved = saved
        self._first: dict[Path, Attribute] | None = None
        self._restored: set[Path] = set()
        self._reset: set[Path] = set(saved["reset"]) if saved else set()
        self._in_pass: dict[Path, Attribute] | None = None
        self._carried: dict[Path, tuple[Attribute, Attribute]] = {}
        """Each carried attribute as it was first seen, and as the last pass left it."""
        self.is_unsettled = False
        """Whether the last pass changed the source, and the next has yet to show what comes of that."""

    def state_dict(self) -> dict[str, Any]:
        if self._saved:
            return self._saved
        in_pass = (
            None if self._in_pass is None else {path: tuple(each) for path, each in self._in_pass.items()}
        )
        carried = {path: (tuple(first), tuple(last)) for path, (first, last) in self._carried.items()}
        return {"in_pass": in_pass, "carried": carried, "reset": list(self._reset)}

    @contextmanager
    def one_pass(self, source: object) -> Iterator[None]:
        start = read_attributes(source)
        first = self._first = self._first or start
        self._reset |= {path for path, (_, last) in self._carried.items() if not last.equals(start.get(path))}
        if self._saved:
            restored = self._to_restore(self._saved, start)
            write_attributes(source, restored)
            start, self._restored, self._saved = read_attributes(source), set(restored), None
        always = {path for path, each in start.items() if each.kind == "generator" or path in self._restored}
        self._in_pass = {**changed_attributes(first, start), **{path: start[path] for path in always}}
        self.is_unsettled = False
        try:
            yield
        finally:
            changed = changed_attributes(start, read_attributes(source))
            self._in_pass, self.is_unsettled = None, bool(changed)
            self._carried = {
                path: (first[path], last)
                for path, last in changed.items()
                if path in first and path in start and _outlasts_a_pass(start[path], last)
            }

    def _to_restore(self, saved: dict[str, Any], now: dict[Path, Attribute]) -> dict[Path, Attribute]:
        if saved["in_pass"] is not None:
            return {path: Attribute(*each) for path, each in saved["in_pass"].items()}
        return {
            path: Attribute(*last)
            for path, (first, last) in saved["carried"].items()
            if path not in self._reset and Attribute(*first).equals(now.get(path))
        }


def _outlasts_a_pass(start: Attribute, end: Attribute) -> bool:
    """Return whether the change is of a generator, an epoch counter or an order, and not of a position."""
    if type(start.value) is int and type(end.value) is int:
        return end.value == start.value + 1
    is_sized = all(hasattr(each.value, "__len__") and getattr(each.value, "ndim", 1) for each in (start, end))
    return end.kind == "generator" or (is_sized and len(start.value) == len(end.value))
