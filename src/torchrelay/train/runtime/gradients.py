"""Track optimizer steps and gradients, so that no checkpoint falls in the middle of gradient accumulation."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchrelay.train.runtime.ranks import is_sharded, local_of

LONGEST_ACCUMULATION = 1024
"""An optimizer that has not stepped for so many steps of a loop is not waited for."""
_LONGEST_TURN = 64
"""The same while another optimizer does step."""


class StepActivity(NamedTuple):
    """What the script did in one step of a loop."""

    nodes: int
    """How many graph nodes autograd recorded, as in a forward pass."""
    has_stepped: bool
    nodes_after_step: int


class _LastStep(NamedTuple):
    at: int
    parameter: Any = None
    gradient: Any = None
    version: int = 0
    """One gradient stands for all: while it is as the step left it, no backward pass has run since."""


class GradientTracker:
    def __init__(self, optimizers: Sequence[Any], named_parameters: Callable[[], dict[str, Any]]) -> None:
        self._given, self._named_parameters = list(optimizers), named_parameters
        self._last_steps: weakref.WeakKeyDictionary[Any, _LastStep] = weakref.WeakKeyDictionary()
        self._latest: Callable[[], Any] = lambda: None
        self.optimizer_steps = self._steps = self._nodes = self._nodes_at_step = 0
        self._is_accumulating = False
        self._hook: Any = None

    def start(self) -> None:
        self._hook = register_optimizer_step_post_hook(untraced(self._on_step))

    def stop(self) -> None:
        if self._hook:
            self._hook.remove()

    def begin_step(self) -> None:
        self._steps += 1
        self._nodes = _autograd_nodes()

    def end_step(self) -> StepActivity:
        latest = self._latest()
        has_stepped = latest is not None and self._last_steps[latest].at == self._steps
        nodes = _autograd_nodes()
        self._is_accumulating |= nodes != self._nodes and not has_stepped
        return StepActivity(nodes - self._nodes, has_stepped, nodes - self._nodes_at_step)

    @property
    def has_optimizer(self) -> bool:
        return bool(self._given or self._last_steps)

    def is_settled(self, waited: int) -> bool:
        """Return whether to save here, after a save has waited for so many steps.

        It waits for the optimizers to step, since a script's own count of batches begins again at a resume.
        Where optimizers take turns and leave each other gradients, it waits for one turn of each.
        """
        ages = {
            each: self._steps - self._last_steps.get(each, _LastStep(-1)).at for each in self._optimizers()
        }
        youngest = min(ages.values(), default=LONGEST_ACCUMULATION)
        if self.hides_gradients and youngest < LONGEST_ACCUMULATION:
            return False
        pending = {id(each) for each in self._pending([p for each in ages for p in parameters_of(each)])}
        waiting = [age for each, age in ages.items() if any(id(p) in pending for p in parameters_of(each))]
        if youngest == 0:
            return all(age < max(waited, 1) or age > _LONGEST_TURN for age in waiting)
        return all(age >= LONGEST_ACCUMULATION for age in waiting)

    @property
    def hides_gradients(self) -> bool:
        """Whether FSDP2 may be accumulating gradients that it has not reduced, which cannot be saved."""
        if not self._is_accumulating:
            return False
        sharded = [p for each in self._optimizers() for p in parameters_of(each) if is_sharded(p)]
        return bool(sharded) and not self._pending(sharded)

    @property
    def ends_in_backward(self) -> bool:
        """Whether a backward pass has followed the last optimizer step."""
        latest = self._latest()
        return latest is not None and bool(self._pending(parameters_of(latest)))

    def pending_names(self) -> list[str]:
        """Return the parameters that have a gradient which no optimizer has stepped on."""
        named = self._named_parameters()
        pending = {id(each) for each in self._pending(list(named.values()))}
        return [name for name, each in named.items() if id(each) in pending]

    def _optimizers(self) -> list[Any]:
        return list({id(each): each for each in (*self._given, *self._last_steps)}.values())

    def _pending(self, parameters: list[Any]) -> list[Any]:
        used = {
            id(p) for each, last in self._last_steps.items() if _is_as_left(last) for p in parameters_of(each)
        }
        unused = (
            each for each in parameters if each.is_leaf and each.grad is not None and id(each) not in used
        )
        return [each for each in unused if _is_nonzero(each.grad)]

    def _on_step(self, optimizer: Any) -> None:
        parameters = (
            each for group in reversed(optimizer.param_groups) for each in reversed(group["params"])
        )
        parameter = next((each for each in parameters if each.grad is not None), None)
        last = _LastStep(self._steps)
        if parameter is not None:
            last = _LastStep(self._steps, parameter, weakref.ref(parameter.grad), parameter.grad._version)
        self._last_steps[optimizer], self._latest = last, weakref.ref(optimizer)
        self.optimizer_steps, self._nodes_at_step = self.optimizer_steps + 1, _autograd_nodes()
        self._is_accumulating = False


def untraced(function: Callable[[Any], None]) -> Callable[..., None]:
    """Return an optimizer's step hook that torch.compile calls, and does not trace."""
    disabled = torch._disable_dynamo(partial(function))  # type: ignore[attr-defined]

    def hook(optimizer: Any, *_: Any) -> None:
        (disabled if torch.compiler.is_compiling() else function)(optimizer)  # That wrapper is slow.

    return hook


def _is_as_left(last: _LastStep) -> bool:
    gradient = None if last.parameter is None else last.parameter.grad
    return gradient is not None and gradient is last.gradient() and gradient._version == last.version


def _is_nonzero(gradient: Any) -> bool:
    local = local_of(gradient)
    if local is not gradient and gradient._version == 0:  # It was never zeroed, whatever this shard holds.
        return True
    return bool((local.coalesce().values() if local.is_sparse else local).any())


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _autograd_nodes() -> int:
    """Return how many nodes autograd has recorded in this thread."""
    return int(torch._C._autograd._get_sequence_nr())
