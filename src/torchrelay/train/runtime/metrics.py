"""Pass the numbers that a script logs on to its agent, without waiting for the GPU."""

from __future__ import annotations

import atexit
import os
from collections import deque
from contextlib import suppress
from functools import lru_cache
from numbers import Real
from typing import Any, Mapping

import torch

from torchrelay.protocol.ring_buffer import LOGGED_VALUES, RingBuffer
from torchrelay.protocol.series import MAX_NAME_BYTES, MAX_SERIES
from torchrelay.train.runtime import reporting


def log(values: Mapping[str, Any] | None = None, /, *, step: int | None = None, **named: Any) -> None:
    """Record numbers, such as `loss=loss`, for `get` and the dashboard. It never waits for the GPU.

    Each is a number or a tensor with one element. They belong to the step that was last reported. `step`
    reports one, unless `progress` or a Session has reported a later one. Rank 0's numbers are kept, and the
    last rank's under names that rank 0 lacks. Does nothing in a job that is not supervised.
    """
    if step is not None:
        reporting.advance_to(step)
    log_at(None, {**(values or {}), **named})


def log_at(step: int | None, values: Mapping[str, Any]) -> None:
    # Checked on every rank and in every job, so that a mistake shows on a laptop.
    for name, value in values.items():
        if not _is_number(value):
            kind = (
                f"a tensor of shape {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__
            )
            raise TypeError(
                f"cannot log {name!r}, which is {kind}: give a number, or a tensor with one element"
            )
    if writer := _writer(os.getpid()):
        writer.add(reporting.current_step() if step is None else int(step), values)


def log_numbers_among(step: int | None, values: Mapping[str, Any]) -> None:
    """Record what a framework logs, less what is not a number."""
    log_at(step, {name: value for name, value in values.items() if _is_number(value)})


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, Real) or (getattr(value, "size", None) == 1 and isinstance(value.item(), Real))


@lru_cache(maxsize=1)
def _writer(process: int) -> _ValueWriter | None:
    """Return None in a rank whose numbers are not kept. It is cached by pid, so that a fork gets its own."""
    ring = RingBuffer.of_rank(LOGGED_VALUES, reporting.own_rank())
    return _ValueWriter(ring) if ring else None


class _ValueWriter:
    def __init__(self, ring: RingBuffer) -> None:
        self._ring = ring
        self._names: set[bytes] = set()
        self._has_warned = False
        self._pending: deque[tuple[int, bytes, Any, Any]] = deque()
        """Each is a step, a name, a value, and the event that marks the end of its copy, if it needs one."""
        atexit.register(self._write_at_exit, os.getpid())

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            key = str(name).encode(errors="replace")[:MAX_NAME_BYTES]
            if key in self._names or len(self._names) < MAX_SERIES:
                self._names.add(key)
                self._pending.append((step, key, *_start_copy(value)))
            elif not self._has_warned:
                self._has_warned = True
                reporting.say(
                    f"a job keeps {MAX_SERIES} logged series, so {name!r} and later ones are left out"
                )
        self._write_ready()

    def _write_ready(self) -> None:
        while self._pending and ((event := self._pending[0][3]) is None or event.query()):
            step, name, value, _ = self._pending.popleft()
            self._ring.append(step, float(value), name)

    def _write_at_exit(self, process: int) -> None:
        if process == os.getpid():
            with suppress(RuntimeError):  # The GPU has failed.
                self._write_ready()


def _start_copy(value: Any) -> tuple[Any, Any]:
    """Return the value, or its copy in pinned memory and the event that says when that is complete."""
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, Real) else value.item(), None
    if hasattr(value, "to_local"):  # A DTensor would need a collective for more than this rank's part.
        value = value.to_local()
    if not value.is_cuda:
        return value.item(), None
    copy, event = value.detach().to("cpu", non_blocking=True), torch.cuda.Event()  # type: ignore[no-untyped-call]
    event.record(torch.cuda.current_stream(value.device))
    return copy, event
