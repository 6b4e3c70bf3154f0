"""Gives a resumed DDP model the gradient buckets that it had.

DDP lays its buckets out again after its first backward pass, in the order in which the gradients came. Among
three ranks or more, a gradient's place in its bucket decides the order of its sum, and so the rounding. So a
new process would round its first step differently, unless DDP is shown those passes beforehand.
"""

from __future__ import annotations

from functools import partial
from itertools import chain
from typing import Any, List

import torch
from torch.nn.parallel import DistributedDataParallel

Pass = List[int]
"""The indexes of a backward pass's gradients, in the order in which they arrived."""


class BucketOrder:
    def __init__(self, replica: DistributedDataParallel) -> None:
        self._replica: Any = replica
        self._passes: list[Pass] = []
        self._current: Pass | None = None
        self._hooks: list[Any] = []
        self._parameters, self._is_sparse = _reduced_parameters(replica)
        self._needed = 2 if replica.static_graph else 1

    def state_dict(self) -> list[Pass]:
        return [*self._passes, *([self._current] if self._current else [])]

    def load_state_dict(self, passes: list[Pass]) -> None:
        """Exchange zeros in the order of those passes. It is a collective of the model's group."""
        indexes, everything = set(chain(*passes)), set(range(len(self._parameters)))
        if indexes == everything or (self._replica.static_graph and indexes <= everything):
            self._passes = passes[: self._needed]
            for each in self._passes:
                self._replay(each)

    def start(self) -> None:
        """Record the passes that DDP has yet to learn from."""
        if self._parameters and len(self._passes) < self._needed:
            untraced = torch._disable_dynamo(partial(self._on_forward))  # type: ignore[attr-defined]
            self._hooks = [self._replica.register_forward_hook(untraced)]
            self._hooks += [
                each.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
                for index, each in enumerate(self._parameters)
                if each.requires_grad
            ]

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _on_forward(self, *_: Any) -> None:
        if torch.is_grad_enabled():
            self._passes = self.state_dict()
            is_complete = len(self._passes) >= self._needed
            self._current = [] if self._replica.require_backward_grad_sync and not is_complete else None
            if is_complete:
                self.stop()

    def _on_gradient(self, index: int, _: object) -> None:
        if self._current is not None:
            self._current.append(index)

    def _replay(self, gradients: Pass) -> None:
        replica, reducer, parameters = self._replica, self._replica.reducer, self._parameters

        def report_gradients(_: torch.Tensor) -> None:
            for index in gradients:
                reducer._autograd_hook(index)
            if replica.static_graph and not replica._static_graph_delay_allreduce_enqueued:
                replica._static_graph_delay_allreduce_enqueued = True
                reducer._delay_all_reduce()

        reducer.prepare_for_forward()
        reducer._rebuild_buckets()
        before = [each.grad for each in parameters]
        for index in gradients:
            zeros = torch.zeros_like(parameters[index])
            parameters[index].grad = zeros.to_sparse(1) if self._is_sparse[index] else zeros
        reducer.prepare_for_backward([])
        # The reducer finishes in a callback of autograd, so it has to run inside a backward pass.
        with torch.enable_grad():
            root = torch.zeros((), device=parameters[0].device, requires_grad=True)
            root.register_hook(report_gradients)  # type: ignore[no-untyped-call]
            root.backward()  # type: ignore[no-untyped-call]
        for each, gradient in zip(parameters, before):
            each.grad = gradient


def _reduced_parameters(replica: Any) -> tuple[list[Any], list[bool]]:
    """Return DDP's parameters and which are sparse, or none if their order in the buckets cannot matter."""
    has_reducer = hasattr(replica, "reducer") and not getattr(replica, "_use_python_reducer", False)
    is_plain = has_reducer and getattr(replica, "mixed_precision", None) is None
    learns_order = replica.static_graph or not replica.find_unused_parameters
    if is_plain and learns_order and replica.process_group.size() > 2:
        parameters, is_sparse = replica._build_params_for_reducer()
        if len(parameters) == len(replica.reducer.get_backward_stats()):
            return parameters, is_sparse
    return [], []
