"""Python's own iterators around `batches`, whose counts are part of a script's state.

Scripts step the optimizer, evaluate and end an epoch by `enumerate` and `islice`, so their counts are saved
and put back. They have no methods for that, so this goes to their fields in CPython.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from itertools import islice
from types import CodeType, FrameType, GeneratorType
from typing import Any, Dict, List

from torchrelay.train.errors import SessionError

Counts = Dict[str, List[int]]

_FIELDS: dict[type, tuple[int, list[int]]] = {enumerate: (1, [0]), islice: (0, [1, 4])}
"""By their numbers: the field that points to the inner iterator, and those that count."""

_free_of_zip: set[tuple[CodeType, int]] = set()


def waiting_counts() -> Counts:
    """Return the counts of those that wait for the item which is being asked for."""
    return {name: [field.value for field in _count_fields(each)] for name, each in _waiting(*_FIELDS).items()}


def restore_counts(saved: Counts) -> Counts:
    """Put the counts back. Return those whose iterator is not waiting yet."""
    found = _waiting(*_FIELDS)
    for name in found.keys() & saved.keys():
        for field, count in zip(_count_fields(found[name]), saved[name]):
            field.value = count
    return {name: each for name, each in saved.items() if name not in found}


def require_no_zip() -> None:
    """Refuse a loop that is zipped with other iterators, which would begin again at a resume."""
    frames = [each for each in _stack() if not _is_ours(each)]
    sites = {(each.f_code, each.f_lasti) for each in frames if "zip" in each.f_code.co_names}
    if sites - _free_of_zip and _waiting(zip):
        raise SessionError(
            "what is zipped with batches would begin again at a resume: give batches the zip of the loaders, "
            "or a StackDataset, and count with enumerate or islice"
        )
    _free_of_zip.update(sites)


def _waiting(*kinds: type) -> dict[str, Any]:
    """Return those around a running frame, by lasting names. The search takes up to a tenth of a second."""
    frames = _stack()
    return {
        f"{type(wrapper).__name__}/{distance}/{'' if _is_ours(frame) else frame.f_code.co_name}": wrapper
        for wrapper in [each for each in gc.get_objects() if type(each) in kinds]
        for frame in frames
        if (distance := _distance(wrapper, frame))
    }


def _is_ours(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("torchrelay."))


def _distance(wrapper: Any, frame: FrameType) -> int:
    """Return how many of Python's iterators, from this one on, lie around a running frame, or else 0."""
    for inner in _inner_iterators(wrapper):
        if isinstance(inner, GeneratorType) and inner.gi_frame is frame:
            return 1
        if frame.f_code.co_name == "__next__" and frame.f_locals.get("self") is inner:
            return 1
        if type(inner) in (*_FIELDS, zip) and (distance := _distance(inner, frame)):
            return distance + 1
    return 0


def _inner_iterators(wrapper: Any) -> list[Any]:
    if type(wrapper) is zip:
        return list(wrapper.__reduce__()[1])
    address = _field(wrapper, _FIELDS[type(wrapper)][0]).value
    return [each for each in gc.get_referents(wrapper) if id(each) == address]


def _count_fields(wrapper: Any) -> list[ctypes.c_ssize_t]:
    return [_field(wrapper, number) for number in _FIELDS[type(wrapper)][1]]


def _field(wrapper: Any, number: int) -> ctypes.c_ssize_t:
    offset = object.__basicsize__ + number * ctypes.sizeof(ctypes.c_ssize_t)
    return ctypes.c_ssize_t.from_address(id(wrapper) + offset)


def _stack() -> list[FrameType]:
    frames = [sys._getframe(1)]
    while caller := frames[-1].f_back:
        frames.append(caller)
    return frames[1:]
