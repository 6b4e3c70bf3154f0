"""Works out which batch the script is training on when a wrapper, such as a CUDA prefetcher, reads ahead.

A wrapper fills its buffer by asking for batches with no computation in between. So the requests before the
first forward pass give its depth. One that does the same after every optimizer step holds that many fewer
between steps.
"""

from __future__ import annotations

import dis
import inspect
from types import FrameType
from typing import Any

from torchrelay.train.errors import SessionError
from torchrelay.train.runtime.gradients import Activity, GradientTracker

MAX_DEPTH = 64
_PASSING_ON = ("torchrelay.", "tqdm", "rich.")
_FOR_ITER = dis.opmap["FOR_ITER"]


class ReadAhead:
    """Tracks one `batches` loop. `known` is the `shape` that the loop had when it was saved."""

    def __init__(
        self, gradients: GradientTracker, known: tuple[int, int] | None, *, is_training: bool
    ) -> None:
        self._gradients, self._known = gradients, known
        self.is_filling = is_training and not known
        """Whether nothing has been computed yet, so that the wrapper may still be filling its buffer."""
        self.requests = 0
        """Before the present one."""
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

    def on_first_request(self, frame: FrameType | None) -> None:
        self._note_site(frame)

    def on_request(self, frame: FrameType | None, activity: Activity) -> None:
        """Note a later request, and what the script has done since the one before."""
        self.requests += 1
        has_stepped = activity.has_stepped or (activity.nodes > 0 and not self._gradients.has_optimizer)
        is_idle = not (has_stepped or activity.nodes)
        if not self._has_stepped and (self.is_filling or self._idle or self.requests == 1):
            self._note_site(frame)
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

    def _note_site(self, frame: FrameType | None) -> None:
        while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
            frame = frame.f_back
        assert frame
        site, code = (frame.f_code, frame.f_lasti), frame.f_code
        # The `for` loop of a plain function has run its body on each batch, even if only to skip it.
        is_loop = code.co_code[frame.f_lasti] == _FOR_ITER and not code.co_flags & inspect.CO_GENERATOR
        self._is_primed |= self._site not in (None, site)
        self._is_direct &= is_loop and not self._is_primed
        self._site = site

    def _require_whole_steps(self, activity: Activity) -> None:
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
