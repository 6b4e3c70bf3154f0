"""State that a script's object keeps in plain attributes, such as a list of an epoch's outputs.

The frameworks save none of it. What has changed since the training began is saved, and put back.
"""

from __future__ import annotations

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, Callable, Dict, Tuple

import torch

from torchrelay.train.runtime.digests import digest
from torchrelay.train.runtime.rng import generator_state, is_generator, set_generator_state

Owners = Dict[str, Tuple[object, Callable[[str], bool]]]

_SCALARS = (bool, int, float, str, bytes, type(None))
_MAPPINGS, _SEQUENCES = (dict, OrderedDict, defaultdict, Counter), (list, tuple, set, deque)
_DEPTH, _MAX_ITEMS = 6, 100_000


class PlainState:
    """Saves changed attributes. `owners` maps a stable name to an object and a filter of its attributes."""

    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._small_at_start = {key: _copy(each) for key, each in self._read().items() if _is_small(each)}
        """For those that a hook changes when it runs again, but that were back at this value when saved."""
        self._at_start = {key: _digest(value) for key, value in self._read().items()}

    def state_dict(self) -> dict[str, Any]:
        changed = {
            key: each for key, each in self._read().items() if _digest(each) != self._at_start.get(key)
        }
        generators = {key: generator_state(each) for key, each in changed.items() if is_generator(each)}
        values = {key: _copy(each) for key, each in changed.items() if key not in generators}
        return {"generators": generators, "values": values}

    def load_state_dict(self, state: dict[str, Any], *, has_new_arguments: bool) -> None:
        """Restore the attributes.

        With new arguments, a scalar that a hook has just set is a setting, and stays.
        """
        now = self._read()
        for key, saved in state["generators"].items():
            if is_generator(now.get(key)):
                set_generator_state(now[key], saved)
        for key, saved in {**self._small_at_start, **state["values"]}.items():
            live = now.get(key)
            is_setting = key in now and type(live) in _SCALARS and _digest(live) != self._at_start.get(key)
            if key[0] not in self._owners or (has_new_arguments and is_setting):
                continue
            if key in now and _digest(live) == _digest(saved):
                continue  # It may be a view of the weights.
            if isinstance(live, (list, deque)) and isinstance(saved, (list, deque)):
                live.clear()  # In place, since the script may hold it too.
                live.extend(saved)
            elif isinstance(live, dict) and isinstance(saved, dict):
                live.clear()
                live.update(saved)
            else:
                vars(self._owners[key[0]][0])[key[1]] = saved

    def _read(self) -> dict[tuple[str, str], Any]:
        return {
            (owner, name): value
            for owner, (each, is_own) in self._owners.items()
            for name, value in vars(each).items()
            if is_own(name) and (is_generator(value) or _is_plain(value))
        }


def _is_plain(value: Any, depth: int = _DEPTH) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
        return bool(value.dtype != object)
    if type(value) in _MAPPINGS + _SEQUENCES:
        items = value.items() if isinstance(value, dict) else value
        return bool(depth) and len(value) <= _MAX_ITEMS and all(_is_plain(each, depth - 1) for each in items)
    return type(value) in _SCALARS or (type(value) is torch.Tensor and not value.is_meta)


def _is_small(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) in _MAPPINGS + _SEQUENCES and not value)


def _copy(value: Any) -> Any:
    """Return it without autograd's graphs, and without a default factory that may not pickle."""
    if isinstance(value, dict):
        is_builtin = getattr(getattr(value, "default_factory", None), "__module__", "") == "builtins"
        copied = value.copy() if is_builtin or not isinstance(value, defaultdict) else dict(value)
        for key, each in value.items():
            copied[key] = _copy(each)
        return copied
    if isinstance(value, deque):
        return deque(map(_copy, value), value.maxlen)
    if type(value) in _SEQUENCES:
        return type(value)(map(_copy, value))
    return value.detach() if isinstance(value, torch.Tensor) and not value.is_leaf else value


def _digest(value: Any) -> bytes:
    return digest(generator_state(value) if is_generator(value) else _copy(value))
