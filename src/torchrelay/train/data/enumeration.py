"""Lets the count of `enumerate(session.batches(...))` go on after a resume.

Scripts step the optimizer, evaluate and leave the loop by that count, so it is part of their state.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from types import FrameType, GeneratorType
from typing import Any


def waiting_counts() -> list[int]:
    """Return the number that each `enumerate` will give the item that is being asked for, innermost first."""
    return list(map(_count_of, _waiting_enumerators()))


def restore_counts(counts: list[int]) -> list[int]:
    """Set those numbers. Return the ones for which there is no `enumerate` yet."""
    found = _waiting_enumerators()
    for enumerator, count in zip(found, counts):
        # It has no method for this. CPython keeps the count in its first field.
        field = ctypes.c_ssize_t.from_address(id(enumerator) + object.__basicsize__)
        if field.value == _count_of(enumerator):
            field.value = count
    return counts[len(found) :]


def _waiting_enumerators() -> list[Any]:
    frames: list[FrameType] = []
    frame = sys._getframe().f_back
    while frame:
        frames, frame = [*frames, frame], frame.f_back
    enumerators = [each for each in gc.get_objects() if type(each) is enumerate]
    found = [
        (depth, each)
        for each in enumerators
        for depth, frame in enumerate(frames)
        if _is_running(each.__reduce__()[1][0], frame)
    ]
    return [each for _, each in sorted(found, key=lambda pair: pair[0])]


def _count_of(enumerator: Any) -> int:
    return int(enumerator.__reduce__()[1][1])


def _is_running(iterator: object, frame: FrameType) -> bool:
    if isinstance(iterator, GeneratorType):
        return iterator.gi_frame is frame
    return frame.f_code.co_name == "__next__" and frame.f_locals.get("self") is iterator
