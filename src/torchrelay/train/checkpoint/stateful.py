"""The kinds of object that a Session can save, each behind the same few methods."""

from __future__ import annotations

import copy
import sys
from collections import deque
from functools import partial
from itertools import islice
from typing import Any, Callable, Iterator, Sequence, Tuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from torchrelay.train.checkpoint.settings import set_in_place
from torchrelay.train.data.attributes import has_state
from torchrelay.train.errors import SessionError
from torchrelay.train.runtime.digests import digest, is_dense
from torchrelay.train.runtime.gradients import parameters_of
from torchrelay.train.runtime.rng import generator_state, is_generator, set_generator_state

KeyPath = Tuple[Any, ...]
"""The keys and indexes that lead to a value in a state."""
NamedParameters = Callable[[], "dict[str, torch.Tensor]"]

_MODES = "torchrelay/modes"
_ADDED, _DTYPES = "torchrelay/added", "torchrelay/dtypes"


class StateMismatch(Exception):
    """A saved state does not fit the object."""


class Stateful:
    """An object with `state_dict` and `load_state_dict`. Each rank pickles its state whole."""

    is_by_name = False
    """Whether its tensors are stored by name instead, so that any rank can read any part of them."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def get(self) -> Any:
        return self.value.state_dict()

    def set(self, state: Any) -> None:
        self.value.load_state_dict(state)

    def select(self, saved: Sequence[Any], is_elsewhere: Callable[[Any], bool]) -> Any:
        """Return this rank's state, given those of the old ranks that it may take from.

        `is_elsewhere` tells whether another rank has an entry of that name.
        """
        return saved[0]

    def parameters(self) -> dict[KeyPath, torch.Tensor]:
        """Map the start of a key path to the parameter whose shape and sharding the tensors there have."""
        return {}


class ModuleState(Stateful):
    """A module's `state_dict`, and which parameters the training has frozen and modules it set to eval."""

    is_by_name = True

    def __init__(self, value: nn.Module) -> None:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp and any(isinstance(each, fsdp.FullyShardedDataParallel) for each in value.modules()):
            raise SessionError("FullyShardedDataParallel is not supported: use fully_shard (FSDP2) or DDP")
        self._wrapped = value
        # Without the wrappers' prefixes, the bare model can load the checkpoint too.
        while isinstance(value, DistributedDataParallel) or "_orig_mod" in value._modules:
            value = next(value.children())
        super().__init__(value)
        self._initial_modes = {name: getattr(owner, name[1]) for name, owner in self._mode_owners()}

    def get(self) -> Any:
        state = self.value.state_dict()
        modes = {name: getattr(owner, name[1]) for name, owner in self._mode_owners()}
        state[_MODES] = {name: mode for name, mode in modes.items() if mode != self._initial_modes.get(name)}
        return state

    def select(self, saved: Sequence[Any], is_elsewhere: Callable[[Any], bool]) -> Any:
        state = self.value.state_dict()
        live = set(state)
        state.clear()  # What is left is the modules' versions.
        for key in dict.fromkeys(key for each in saved for key in each if key != _MODES):
            if key in live or not is_elsewhere(key):
                state[key] = _common_value(key, [each[key] for each in saved if key in each])
        if missing := live - state.keys():
            raise StateMismatch(f"it has no {min(missing)}")
        state[_MODES] = {name: mode for each in saved[::-1] for name, mode in each.get(_MODES, {}).items()}
        return state

    def set(self, state: Any) -> None:
        modes = {**self._initial_modes, **state.pop(_MODES)}
        for name, buffer in self.value.named_buffers():  # One may have grown, as a queue does.
            if isinstance(state.get(name), torch.Tensor) and state[name].shape != buffer.shape:
                buffer.data = buffer.new_empty(state[name].shape)
        unexpected = self.value.load_state_dict(state, strict=False).unexpected_keys
        # A quantised layer offers tensors that it cannot load. They have been filled in place.
        loaded = self.value.state_dict() if unexpected else {}
        for key in unexpected:
            if key not in loaded or digest(loaded[key]) != digest(state[key]):
                raise StateMismatch(f"the model cannot load its {key}")
        for name, owner in self._mode_owners():
            if modes.get(name, getattr(owner, name[1])) != getattr(owner, name[1]):
                setattr(owner, name[1], modes[name])

    def parameters(self) -> dict[KeyPath, torch.Tensor]:
        return {(name,): each for name, each in self.value.named_parameters(remove_duplicate=False)}

    def statistics(self) -> list[str]:
        """Return the buffers for which rank 0's will do: those that DDP broadcasts, and running means."""
        broadcast = {
            id(buffer)
            for each in self._wrapped.modules()
            if isinstance(each, DistributedDataParallel) and each.broadcast_buffers
            for name, buffer in each.module.named_buffers()
            if name not in each.parameters_to_ignore
        }
        norms = (each for each in self.value.modules() if hasattr(each, "track_running_stats"))
        chosen = broadcast | {id(buffer) for each in norms for buffer in each.buffers()}
        return [name for name, each in self.value.named_buffers(remove_duplicate=False) if id(each) in chosen]

    def _mode_owners(self) -> Iterator[tuple[tuple[str, str], object]]:
        yield from (((name, "training"), each) for name, each in self.value.named_modules())
        yield from (((name, "requires_grad"), each) for name, each in self.value.named_parameters())


class OptimizerState(Stateful):
    """An optimizer's state, keyed by parameter name, so that it does not depend on which rank has which.

    A parameter that is in none of the Session's objects is named by its place, as all are in format 1.
    """

    is_by_name = True

    def __init__(self, value: torch.optim.Optimizer, named_parameters: NamedParameters) -> None:
        super().__init__(value)
        self._named_parameters = named_parameters
        zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
        self._is_zero = bool(zero and isinstance(value, zero.ZeroRedundancyOptimizer))
        self._initial = set(self._names(value))

    def get(self) -> Any:
        state, names = self._local.state_dict(), self._names(self._local)
        if not _is_standard(state, len(names)):
            return state
        groups = [
            {**each, "params": [names[index] for index in each["params"]]} for each in state["param_groups"]
        ]
        if self._is_zero:  # Schedulers set the outer groups, which the next step copies inwards.
            outer = iter(self._names(self.value))
            groups = [
                {**each, "params": [next(outer) for _ in each["params"]]} for each in self.value.param_groups
            ]
        added = [name for each in groups for name in each["params"] if name not in self._initial]
        if any(isinstance(name, int) for name in added):
            raise SessionError("an optimizer has gained a parameter that is in none of the Session's modules")
        return {
            **state,
            "state": {
                names[key] if isinstance(key, int) else key: each for key, each in state["state"].items()
            },
            "param_groups": groups,
            _ADDED: added,
            _DTYPES: {name: str(each.dtype) for name, each in zip(names, parameters_of(self._local))},
        }

    def select(self, saved: Sequence[Any], is_elsewhere: Callable[[Any], bool]) -> Any:
        if _ADDED not in saved[0]:
            return saved[0]
        self._add_groups(saved)
        names, local = iter(self._names(self.value)), set(self._names(self._local))
        groups = []
        for index, live in enumerate(self.value.param_groups):
            own = [next(names) for _ in live["params"]]
            matching = (
                group
                for each in saved
                for group in each["param_groups"]
                if set(own[:1]) & set(group["params"])
            )
            group = next(matching, None) or next(iter(saved[0]["param_groups"][index : index + 1]), None)
            if group is None:
                raise StateMismatch(f"it has no parameter group {index}")
            groups.append({**group, "params": own})
        trained = {name for each in saved for group in each["param_groups"] for name in group["params"]}
        wanted = dict.fromkeys(
            key for each in saved for key in each["state"] if key in local or key not in trained
        )
        if len(saved) == 1 and trained and not trained & {name for each in groups for name in each["params"]}:
            raise StateMismatch(f"it trains other parameters, such as {min(map(str, trained))}")
        state = {
            key: _common_value(key, [each["state"][key] for each in saved if key in each["state"]])
            for key in wanted
        }
        dtypes = {name: dtype for each in saved for name, dtype in each[_DTYPES].items()}
        return {**saved[0], "state": state, "param_groups": groups, _DTYPES: dtypes}

    def set(self, state: Any) -> None:
        local, loadable = self._local, state
        if _ADDED in state:
            places = {name: index for index, name in enumerate(self._names(local))}
            loadable = {key: each for key, each in state.items() if key not in (_ADDED, _DTYPES)}
            loadable["state"] = {places.get(key, key): each for key, each in state["state"].items()}
            loadable["param_groups"] = [
                {**each, "params": sorted(places[name] for name in each["params"] if name in places)}
                for each in state["param_groups"]
            ]
        groups = local.param_groups
        local.load_state_dict(loadable)
        for live in (groups, self.value.param_groups) if self._is_zero else (groups,):
            for group, loaded in zip(live, local.param_groups):  # The script may hold these.
                for key in loaded.keys() - {"params"}:
                    set_in_place(group, key, loaded[key])
        if local.param_groups is not groups:
            local.param_groups = groups
        if _ADDED in state:
            self._undo_casts(state)

    def parameters(self) -> dict[KeyPath, torch.Tensor]:
        parameters = parameters_of(self._local)
        return {
            ("state", key): each
            for keys in (range(len(parameters)), self._names(self._local))
            for key, each in zip(keys, parameters)
        }

    @property
    def has_added_groups(self) -> bool:
        return not self._initial.issuperset(self._names(self.value))

    @property
    def _local(self) -> Any:
        """The optimizer that has this rank's state."""
        return self.value.optim if self._is_zero else self.value

    def _names(self, optimizer: Any) -> list[str | int]:
        known = {id(each): name for name, each in reversed(list(self._named_parameters().items()))}
        places = {id(each): index for index, each in enumerate(parameters_of(self.value))}
        return [known.get(id(each), places.get(id(each), -1)) for each in parameters_of(optimizer)]

    def _add_groups(self, saved: Sequence[Any]) -> None:
        """Give the optimizer the parameters that it gained during the training."""
        known = self._named_parameters()
        for each in (each for each in saved if each[_ADDED]):
            missing = set(each[_ADDED]).intersection(known).difference(self._names(self.value))
            for index, group in enumerate(each["param_groups"]):
                names = [name for name in group["params"] if name in missing]
                if names and index < len(self.value.param_groups):
                    self.value.param_groups[index]["params"] += [known[name] for name in names]
                elif names:
                    is_named = "param_names" in self.value.param_groups[0]
                    added = [(name, known[name]) if is_named else known[name] for name in names]
                    type(self.value).add_param_group(self.value, {"params": added})

    def _undo_casts(self, state: Any) -> None:
        """Undo torch's cast to each parameter's type, which rounds the float32 moments of 16-bit weights."""
        for name, parameter in zip(self._names(self._local), parameters_of(self._local)):
            saved = state["state"].get(name)
            if isinstance(saved, dict) and state[_DTYPES].get(name) == str(parameter.dtype):
                loaded = self._local.state[parameter]
                for key, value in saved.items():
                    is_tensor = isinstance(value, torch.Tensor)
                    if is_tensor and getattr(loaded.get(key), "dtype", value.dtype) != value.dtype:
                        loaded[key] = value.to(loaded[key].device)


class GradientState(Stateful):
    """The gradients that no optimizer has stepped on yet. `value` returns their parameters' names."""

    is_by_name = True

    def __init__(self, value: Callable[[], Sequence[str]], named_parameters: NamedParameters) -> None:
        super().__init__(value)
        self._named_parameters = named_parameters

    def get(self) -> Any:
        parameters = self._named_parameters()
        return {name: parameters[name].grad for name in self.value()}

    def select(self, saved: Sequence[Any], is_elsewhere: Callable[[Any], bool]) -> Any:
        known = self._named_parameters()
        return {name: marker for each in saved for name, marker in each.items() if name in known}

    def set(self, state: Any) -> None:
        parameters = self._named_parameters()
        for name in {*self.value(), *state}:
            parameters[name].grad = state[name].to(parameters[name].device) if name in state else None

    def parameters(self) -> dict[KeyPath, torch.Tensor]:
        return {(name,): each for name, each in self._named_parameters().items()}


class UnsavedState(Stateful):
    """What `state_dict` leaves out: non-persistent buffers that have changed, and TorchMetrics' sums.

    `value` has the modules by name.
    """

    def __init__(self, value: dict[str, nn.Module]) -> None:
        super().__init__(value)
        self._initial = {key: digest(each) for key, each in self._buffers().items()}

    def get(self) -> Any:
        state = {key: each for key, each in self._buffers().items() if digest(each) != self._initial.get(key)}
        for name, module in self.value.items():
            is_metric = hasattr(module, "add_state") and "_update_count" in vars(module)
            for key in (*vars(module)["_defaults"], "_update_count", "_computed") if is_metric else ():
                state[name, key] = getattr(module, key)
        return state

    def set(self, state: Any) -> None:
        buffers = self._buffers()
        for (name, key), saved in state.items():
            live = buffers.get((name, key))
            if live is not None and (live.shape, live.dtype) == (saved.shape, saved.dtype):
                live.detach().copy_(saved)
            elif name in self.value:
                setattr(self.value[name], key, saved)

    def _buffers(self) -> dict[tuple[str, str], Any]:
        return {
            (name, key): buffer
            for name, module in self.value.items()
            for key, buffer in module._buffers.items()
            if key in module._non_persistent_buffers_set and type(buffer) is torch.Tensor and is_dense(buffer)
        }


class LoaderState(Stateful):
    """A loader, sampler or stream, whose state is a place in this rank's data."""

    def set(self, state: Any) -> None:
        self.value.load_state_dict(state)
        if isinstance(self.value, DataLoader) and getattr(self.value, "next_iter_state", None):
            vars(self.value)["_get_iterator"] = partial(self._resumed_iterator, state)

    def _resumed_iterator(self, state: dict[str, Any]) -> Any:
        """Make torchdata's iterator, which counts twice what it skips, and so would spoil the next resume."""
        loader, snapshot = self.value, state.get("_snapshot", {})
        done = state.get("_num_yielded") or snapshot.get("_snapshot_step", 0)
        done += state.get("_steps_since_snapshot", 0)
        del loader._get_iterator
        iterator = loader._get_iterator()
        if done and iterator._num_yielded >= 2 * done and not iterator._finished:
            iterator = loader._get_iterator()
            deque(islice(iterator, done), maxlen=0)
        return iterator


class GeneratorState(Stateful):
    def get(self) -> Any:
        return generator_state(self.value)

    def set(self, state: Any) -> None:
        set_generator_state(self.value, state)


class CollectionState(Stateful):
    """A dict, list or tensor. The script holds references into it, so it is refilled and never replaced."""

    def get(self) -> Any:
        return self.value

    def set(self, state: Any) -> None:
        if isinstance(self.value, torch.Tensor):
            self.value.detach().copy_(state)
        else:
            _refill(self.value, state, set())


def stateful_of(name: str, value: object, named_parameters: NamedParameters) -> Stateful:
    """Wrap one of the script's objects, other than a module."""
    if isinstance(value, torch.optim.Optimizer):
        return OptimizerState(value, named_parameters)
    if has_state(value):
        return LoaderState(value) if hasattr(value, "__iter__") else Stateful(value)
    if is_generator(value):
        return GeneratorState(value)
    if isinstance(value, (dict, list, torch.Tensor)):
        _require_plain_items(name, value)
        return CollectionState(value)
    raise TypeError(
        f"Session cannot restore {name}, a {type(value).__name__}, in place: "
        "put it in a dict, or give it state_dict and load_state_dict"
    )


def _refill(container: Any, saved: Any, refilled: set[int]) -> Any:
    """Return `container` with the content of `saved`, at every depth, or else `saved` itself."""
    are_alike = any(isinstance(container, each) and isinstance(saved, each) for each in (dict, list))
    if id(container) in refilled or not are_alike:
        return saved
    refilled.add(id(container))
    old, saved = copy.copy(container), copy.copy(saved)
    container.clear()
    if isinstance(container, list):
        container.extend(
            _refill(old[index], each, refilled) if index < len(old) else each
            for index, each in enumerate(saved)
        )
    else:
        container.update({key: _refill(old.get(key), each, refilled) for key, each in saved.items()})
    return container


def _common_value(key: object, versions: list[Any]) -> Any:
    if len(versions) > 1 and len(set(map(digest, versions))) > 1:
        raise StateMismatch(f"its {key} differed between the ranks, and cannot be shared out at another size")
    return versions[0]


def _is_standard(state: Any, parameters: int) -> bool:
    """Return whether an optimizer's `state_dict` has torch's own form."""
    groups = state.get("param_groups") if isinstance(state, dict) and "state" in state else None
    return groups is not None and [index for each in groups for index in each["params"]] == list(
        range(parameters)
    )


def _require_plain_items(name: str, container: object) -> None:
    """Refuse a container of live objects: it is refilled with copies, and the originals would go on."""
    if not isinstance(container, (dict, list, tuple)):
        return
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        trained = isinstance(item, torch.Tensor) and item.requires_grad
        if trained or has_state(item) or is_generator(item):
            raise TypeError(
                f"Session cannot restore {name}[{key!r}], a {type(item).__name__}, in place: "
                "give it a keyword of its own"
            )
        _require_plain_items(f"{name}[{key!r}]", item)
