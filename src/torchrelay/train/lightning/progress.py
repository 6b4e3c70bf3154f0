"""`LoopProgress`: puts Lightning's counters at the place of a checkpoint.

Lightning's own restart guesses that place from its counters, and then skips or repeats hooks, validation and
scheduler steps. So it is off: the loops enter the saved epoch as a new one, and get their counts back.
"""

from __future__ import annotations

from typing import Any


class LoopProgress:
    """Create it once the loops' state is loaded. `reopens` an epoch that the training's end had cut short."""

    def __init__(self, loop: Any, *, reopens: bool) -> None:
        inner, epochs = loop.epoch_loop, loop.epoch_progress
        self._batches = batches = inner.batch_progress
        if reopens:
            epochs.total.processed -= 1
            epochs.current.processed -= 1
        self.is_in_epoch = epochs.current.ready > epochs.current.processed
        has_begun = epochs.current.started == epochs.current.ready
        # Only a checkpoint that was saved from inside a hook has counters that disagree.
        if self.is_in_epoch and has_begun and batches.is_last_batch:
            self.is_in_epoch = False
            epochs.increment_processed()
        if batches.total.completed < batches.total.processed:
            inner._batches_that_stepped += 1
        for each in (epochs.total, epochs.current, batches.total, batches.current):
            each.ready = each.started = each.completed = each.processed
        if not has_begun:
            batches.reset_on_run()
        self.batches_done: int = batches.current.ready
        optimizer, validation = inner.automatic_optimization.optim_progress, inner.val_loop.batch_progress
        self._counts = [
            (each, each.state_dict()) for each in (batches, inner.scheduler_progress, optimizer, validation)
        ]
        for each in (loop, inner, inner.val_loop):
            each.on_iteration_done()

    def restore(self, batches_done: int) -> None:
        """Undo the reset at an epoch's start. `batches_done` is another if the batch size has changed."""
        for tracker, state in self._counts:
            tracker.load_state_dict(state)
        self._batches.current.increment_by(batches_done - self.batches_done)
