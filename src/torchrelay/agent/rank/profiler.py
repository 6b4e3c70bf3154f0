"""Split each of a rank's steps into data, compute, waiting for peers and garbage collection.

A collective makes all ranks finish together, so only this split can show which of them is slow. It needs no
change to the script: from the first optimizer step on, the places where torch loads and waits are wrapped.
On CUDA the times are those of events on the training's stream. They count only what holds the GPU up, and
are read once they have passed, so nothing synchronizes.
"""

from __future__ import annotations

import gc
import operator
import os
import sys
from _thread import get_ident
from collections import deque
from contextlib import suppress
from functools import wraps
from time import perf_counter
from types import CodeType, FunctionType
from typing import Any, Callable, List, Tuple

from torchrelay.agent.rank import RankDirectory
from torchrelay.protocol.ring_buffer import STEP_SPLITS, RingBuffer, StepSplit
from torchrelay.protocol.variables import NO_PROFILER_VARIABLE

_COMPUTE, _BETWEEN, _DATA, _WAITING, _GC = range(5)
"""Only the first two can be interrupted by a timed call."""
_COLLECTIVES = (
    "allreduce allreduce_coalesced allgather _allgather_base all_gather_single reduce_scatter "
    "_reduce_scatter_base reduce_scatter_single alltoall alltoall_base all_to_all_single broadcast barrier "
    "reduce gather scatter recv"
)
"""The methods of ProcessGroup, in any version of torch. Under NCCL they return no Work to wait for.

On the CPU they all return one, so they are left alone there.
"""
_MAX_MARKS = 8192
"""A step with more, as with a long evaluation in it, is not measured."""
_MAX_PENDING_STEPS = 16
_BUDGET, _SHORTEST_STEP_SECONDS = 0.003, 0.05
"""Where marks would take a larger share of a step, or of this time, only every few steps are measured."""

Marks = List[Tuple[Any, int]]
"""Each is a clock's reading, and the activity that begins there."""


class HostClock:
    mark_seconds, gc_mark_seconds = 1.5e-6, 0.5e-6
    """What a mark costs. One of a collection needs no wrapper."""
    lowest_gc_generation = 0
    stream: Any = None
    now: Callable[[], Any] = perf_counter
    difference: Callable[[Any, Any], float] = operator.sub

    def has_passed(self, moment: Any) -> bool:
        return True


class CudaClock(HostClock):
    mark_seconds = gc_mark_seconds = 10e-6
    lowest_gc_generation = 2

    def __init__(self, cuda: Any, on_miss: Callable[[], None]) -> None:
        self._cuda, self._on_miss = cuda, on_miss
        self.stream = cuda.current_stream()
        self.now = self._record_event
        self.difference = self._elapsed_seconds

    def has_passed(self, moment: Any) -> bool:
        return bool(moment.query())

    def _record_event(self) -> Any:
        """Miss the reading while a CUDA graph is being captured, which forbids reading events."""
        with suppress(Exception):  # After a device fault, the script's own call is the one to raise it.
            if not self._cuda.is_current_stream_capturing():
                event = self._cuda.Event(enable_timing=True)
                event.record(self.stream)
                return event
        self._on_miss()
        return None

    def _elapsed_seconds(self, end: Any, start: Any) -> float:
        return float(start.elapsed_time(end)) / 1000


class StepProfiler:
    """Writes a StepSplit for each step. At any error of its own it stops, and the training goes on."""

    def __init__(self, directory: RankDirectory) -> None:
        self._directory = directory
        self._torch: Any = None
        self._ring: RingBuffer | None = None
        self._clock = HostClock()
        self._is_on, self._is_measuring = True, False
        self._marks: Marks = []
        self._pending: deque[Marks] = deque(maxlen=_MAX_PENDING_STEPS)
        self._steps_to_skip = 0
        self._thread = 0
        self._before_gc: int | None = None

    def on_step(self) -> None:
        if not self._is_on:
            return
        try:
            if self._ring or self._start():
                self._next_step()
        except Exception:
            self._stop()

    def _start(self) -> bool:
        torch = self._torch = sys.modules["torch"]
        dist = torch.distributed
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else self._directory.rank
        self._ring = None if os.environ.get(NO_PROFILER_VARIABLE) else RingBuffer.of_rank(STEP_SPLITS, rank)
        if not self._ring:
            self._stop()
            return False
        for kind in (HostClock, CudaClock, StepProfiler):
            _hide_from_compiler(
                *(each.__code__ for each in vars(kind).values() if isinstance(each, FunctionType))
            )
        if torch.cuda.is_initialized():
            self._clock = CudaClock(torch.cuda, on_miss=self._drop_step)
            with suppress(AttributeError, OSError):  # Older versions of torch do not give it.
                uuid = torch.cuda.get_device_properties(self._clock.stream.device).uuid
                self._directory.gpu.write_text(f"GPU-{uuid}")
            self._time(torch.cuda.Stream, "wait_event", _WAITING, lambda stream: stream == self._clock.stream)
        self._time(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", _DATA)
        if dist.is_available():
            self._time(dist.Reducer, "prepare_for_forward", _COMPUTE)
            self._time(dist, "_broadcast_coalesced", _WAITING)
            self._time(torch._C._distributed_c10d.Work, "wait", _WAITING)
            functional = sys.modules.get("torch.distributed._functional_collectives")
            for name in ("wait", "trigger_wait"):  # DTensor's collectives
                self._time(getattr(functional, "AsyncCollectiveTensor", None), name, _WAITING)
            for name in _COLLECTIVES.split() if isinstance(self._clock, CudaClock) else ():
                self._time(dist.ProcessGroup, name, _WAITING)
        self._time_backward()
        gc.callbacks.append(self._on_gc)
        os.register_at_fork(after_in_child=self._stop)
        return True

    def _stop(self) -> None:
        """Stop measuring. The marks stay, since a forked process must not free CUDA events."""
        self._is_on = self._is_measuring = False

    def _drop_step(self) -> None:
        self._is_measuring = False

    def _next_step(self) -> None:
        self._thread = get_ident()
        self._mark(_BETWEEN)
        if self._is_measuring:
            self._pending.append(self._marks)
            self._marks = self._marks[-1:]
        elif self._steps_to_skip:
            self._steps_to_skip -= 1
        if not (self._is_measuring or self._steps_to_skip):
            self._marks, self._is_measuring = [], self._is_on
            self._mark(_BETWEEN)
        while self._is_measuring and self._pending and self._clock.has_passed(self._pending[0][-1][0]):
            self._write(self._pending.popleft())
        self._is_measuring &= not self._steps_to_skip

    def _write(self, marks: Marks) -> None:
        clock = self._clock
        spent, batches, gc_marks, seconds = [0.0] * 5, 0, 0, clock.difference
        start, activity = marks[0]
        for end, following in marks[1:]:
            spent[activity] += seconds(end, start)
            if activity == _GC:
                gc_marks += 2
            elif following == _DATA:
                batches += 1
            start, activity = end, following
        compute, between, data, waiting, collecting = spent
        assert self._ring
        self._ring.append(*StepSplit(data, compute + between, waiting, collecting, between, batches))
        cost = (len(marks) - gc_marks) * clock.mark_seconds + gc_marks * clock.gc_mark_seconds
        self._steps_to_skip = int(cost / (_BUDGET * max(sum(spent), _SHORTEST_STEP_SECONDS)))

    def _mark(self, activity: int) -> None:
        self._is_measuring &= len(self._marks) < _MAX_MARKS
        if self._is_measuring:
            self._marks.append((self._clock.now(), activity))

    def _begin(self, activity: int) -> bool:
        """Mark an activity, unless it is part of another or is not the training's own.

        It runs around every collective, where the caches are cold, so it calls no Python function.
        """
        marks, now = self._marks, self._clock.now
        if (
            self._is_measuring
            and 0 < len(marks) < _MAX_MARKS
            and marks[-1][1] <= _BETWEEN
            and (get_ident() == self._thread or self._torch._C._current_graph_task_id() >= 0)
        ):
            marks.append((now(), activity))
            return True
        return False

    def _on_gc(self, phase: str, info: dict[str, int]) -> None:
        if phase == "stop":
            if self._before_gc is not None:
                self._mark(self._before_gc)
            self._before_gc = None
            return
        activity = self._marks[-1][1] if self._is_measuring and self._marks else _WAITING
        if activity != _WAITING and info["generation"] >= self._clock.lowest_gc_generation:
            self._before_gc = activity
            self._mark(_GC)

    def _time(self, owner: Any, name: str, activity: int, only: Callable[[Any], bool] | None = None) -> None:
        """Count the calls of a function as `activity`. `only` selects them by their first argument."""
        if (function := getattr(owner, name, None)) is None:
            return
        is_compiling, now = self._torch.compiler.is_dynamo_compiling, self._clock.now

        def timed(*arguments: Any, **keywords: Any) -> Any:
            if is_compiling() or (only and not only(arguments[0])) or not self._begin(activity):
                return function(*arguments, **keywords)
            try:
                return function(*arguments, **keywords)
            finally:
                self._marks.append((now(), _COMPUTE))

        _replace(owner, name, timed)

    def _time_backward(self) -> None:
        """Count the final callbacks of a backward pass as waiting, since DDP waits in one, inside C++."""
        autograd = self._torch.autograd
        run = autograd._engine_run_backward

        def queue_mark(*_: object) -> None:
            autograd.Variable._execution_engine.queue_callback(lambda: self._begin(_WAITING))

        def timed(outputs: Any, *arguments: Any, **keywords: Any) -> Any:
            root = (
                getattr(outputs[0], "grad_fn", None) if outputs and keywords.get("accumulate_grad") else None
            )
            if root is None or not self._may_hook_backward() or not self._begin(_COMPUTE):
                return run(outputs, *arguments, **keywords)
            hook = root.register_prehook(queue_mark)
            try:
                return run(outputs, *arguments, **keywords)
            finally:
                hook.remove()
                self._mark(_COMPUTE)

        _replace(autograd, "_engine_run_backward", timed)

    def _may_hook_backward(self) -> bool:
        """Return False in a reentrant pass, and where the compiler would trace the hook."""
        compiler = sys.modules.get("torch._dynamo.compiled_autograd")
        is_traced = (
            getattr(compiler, "compiled_autograd_enabled", False) or self._torch.compiler.is_compiling()
        )
        return self._is_measuring and not is_traced and self._torch._C._current_graph_task_id() < 0


def _replace(owner: Any, name: str, wrapper: Any) -> None:
    # pybind11 tells a call of the base class from an override by the name of the calling frame.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    _hide_from_compiler(wrapper.__code__)
    setattr(owner, name, wraps(getattr(owner, name))(wrapper))


def _hide_from_compiler(*codes: CodeType) -> None:
    """Keep torch.compile from tracing functions and their inner ones. What they call is still compiled."""
    for code in codes:
        sys.modules["torch._dynamo.eval_frame"].skip_code(code)
        _hide_from_compiler(*(each for each in code.co_consts if isinstance(each, CodeType)))
