"""Track the iterators that a script wraps around `batches`: prefetchers, `enumerate` and `islice`.

A prefetcher reads ahead, so the batch in training is not the last one asked for. Scripts step the optimizer,
evaluate and end an epoch by `enumerate` and `islice`, so their counts are saved and put back. They have no
methods for that, so this goes to their fields in CPython.
"""

from __future__ import annotations

import ctypes
import dis
import gc
import inspect
import sys
from itertools import islice
from types import CodeType, FrameType, GeneratorType
from typing import Any, Dict, List

from torchrelay.train.errors import SessionError
from torchrelay.train.runtime.gradients import GradientTracker, StepActivity

MAX_DEPTH = 64
_PASSING_ON = ("torchrelay.", "tqdm", "rich.")
_FOR_ITER = dis.opmap["FOR_ITER"]

Counts = Dict[str, List[int]]

_FIELDS: dict[type, tuple[int, list[int]]] = {enumerate: (1, [0]), islice: (0, [1, 4])}
"""By their numbers: the field that points to the inner iterator, and those that count."""

_free_of_zip: set[tuple[CodeType, int]] = set()


class ReadAhead:
    """Tracks one `batches` loop. `known` is the `shape` that the loop had when it was saved.

    A wrapper fills its buffer by asking for batches with no computation in between. So the requests before
    the first forward pass give its depth. One that does the same after every optimizer step holds that many
    fewer between steps.
    """

    def __init__(
        self, gradients: GradientTracker, known: tuple[int, int] | None, *, is_training: bool
    ) -> None:
        self._gradients, self._known = gradients, known
        self.is_filling = is_training and not known
        """Whether nothing has been computed yet, so that the wrapper may still be filling its buffer."""
        self.requests = 0
        """How many batches were asked for before the present one."""
        self.done = 0
        """How many batches the script is known to have finished with."""
        self._idle = self._run = self._floor = self._first_nodes = 0
        self._burst: int | None = known[1] if known else None
        self._site: Any = None
        self._is_direct, self._is_primed = True, False
        self._has_stepped = self._follows_step = self._is_counting = False

    @property
    def depth(self) -> int:
        """How many more batches the wrapper holds when the script begins to train on one."""
        if self._known:
            return self._known[0]
        return 0 if self._is_direct or self._idle > MAX_DEPTH else self._idle

    @property
    def burst(self) -> int:
        """How many of those it hands on before it asks again."""
        return min(self._burst or 0, self.depth)

    @property
    def shape(self) -> tuple[int, int] | None:
        return None if self.is_filling else (self.depth, self.burst)

    @property
    def is_settled(self) -> bool:
        """Whether the batches from `done` on are known to be untouched."""
        if self.is_filling:
            return not self.requests
        return not self.depth or (self._follows_step and self._burst is not None)

    def on_request(self, frame: FrameType | None, activity: StepActivity) -> None:
        """Note a later request, and what the script has done since the one before."""
        self.requests += 1
        has_stepped = activity.has_stepped or (activity.nodes > 0 and not self._gradients.has_optimizer)
        is_idle = not (has_stepped or activity.nodes)
        if not self._has_stepped and (self.is_filling or self._idle or self.requests == 1):
            self.note_call_site(frame)
        if not self._has_stepped and not is_idle:
            self._require_whole_steps(activity)
        if self.is_filling:
            self._idle += is_idle
            self.is_filling = is_idle and self._idle <= MAX_DEPTH
        elif self._is_counting and is_idle:
            self._run += 1
        elif self._is_counting:
            self._burst = self._run if self._burst is None else min(self._burst, self._run)
        self._is_counting = has_stepped or (self._is_counting and is_idle)
        self._follows_step = has_stepped
        if has_stepped:
            self._has_stepped, self._run, self._floor = True, 0, self.requests - self.depth + self.burst
        self.done = max(0, self._floor, self.requests - self.depth)

    def note_call_site(self, frame: FrameType | None) -> None:
        while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
            frame = frame.f_back
        assert frame
        site, code = (frame.f_code, frame.f_lasti), frame.f_code
        # The `for` loop of a plain function has run its body on each batch, even if only to skip it.
        is_loop = code.co_code[frame.f_lasti] == _FOR_ITER and not code.co_flags & inspect.CO_GENERATOR
        self._is_primed |= self._site not in (None, site)
        self._is_direct &= is_loop and not self._is_primed
        self._site = site

    def _require_whole_steps(self, activity: StepActivity) -> None:
        """Refuse a script whose requests never fall between two steps."""
        gradients, first_nodes = self._gradients, self._first_nodes
        self._first_nodes = first_nodes or activity.nodes
        if self._idle > MAX_DEPTH and not self._is_direct:
            raise SessionError(
                f"more than {MAX_DEPTH} batches were read ahead: use num_workers to load ahead"
            )
        if not (self._is_primed and gradients.has_optimizer):
            return
        if activity.has_stepped:
            is_mid_step = gradients.ends_in_backward or 0 < first_nodes <= activity.nodes_after_step
        else:
            is_mid_step = not (first_nodes or gradients.hides_gradients or gradients.pending_names())
        if is_mid_step:
            raise SessionError(
                "the next batch is asked for in the middle of a step, where no checkpoint can be saved: ask "
                "for it after optimizer.step(), and use num_workers to load ahead"
            )


def waiting_counts() -> Counts:
    """Return the counts of the `enumerate` and `islice` objects that are waiting for the next batch."""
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
    """Return the iterators of these types around a running frame, by stable names. It takes up to 0.1 s."""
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
