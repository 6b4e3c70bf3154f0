"""Runs in a drill's ranks: fingerprint the weights and the samples of each optimizer step, cheaply."""

from __future__ import annotations

import ctypes
import hashlib
import math
import sys
from contextlib import suppress
from functools import lru_cache, wraps
from typing import Any, Iterator, Mapping

from torchrelay.protocol.drill_markers import min_hash

_ELEMENTS = 16
_HASH_MASK = 2**36 - 1

_MAX_ROWS = 8192
"""More rows are taken for the parts of one sample, such as the nodes of a graph."""
_ELEMENTS_PER_ROW = 1024
_MAX_DRAWS = 2**16


class WeightSample:
    """The elements that this rank holds, of those at fixed positions in each whole parameter.

    Python's hash of numbers is the same in every process.
    """

    def __init__(self, optimizer: Any) -> None:
        trained = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        self._trained, self._parts = trained, []
        hashes: list[int] = []
        for keys, part in filter(None, map(_elements, trained)):
            self._parts.append(part)
            hashes += (hash(pair) & _HASH_MASK for pair in zip(keys, part.nan_to_num().tolist()))
        self.layout = hash(tuple(tuple(_local(each.detach()).shape) for each in trained))
        self.fingerprint = hash(tuple(hashes))
        self.shapes = min_hash(hash(tuple(each.shape)) & _HASH_MASK for each in trained)
        self.sketch = min_hash(hashes)

    @property
    def count(self) -> int:
        """The number of weights that the sample was taken from."""
        return sum(_local(each.detach()).numel() for each in self._trained)

    @property
    def is_rounded(self) -> bool:
        """Whether the weights fit in 16 bits, as after loading a half-precision checkpoint."""
        torch = sys.modules["torch"]
        wide = [part for part in self._parts if part.dtype in (torch.float32, torch.float64)]
        return bool(wide) and any(
            all(part.to(narrow).to(part.dtype).equal(part) for part in wide)
            for narrow in (torch.float16, torch.bfloat16)
        )


def is_idle_step(optimizer: Any) -> bool:
    """Return whether all gradients are zero, as in the step by which DCP's `get_state_dict` creates state."""
    gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
    dense = [_local(each) for each in gradients if each is not None and not each.is_sparse]
    return bool(dense) and not any(each.any() for each in dense)


def _local(tensor: Any) -> Any:
    """Return this rank's shard of a DTensor, since reading more would be a collective."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _elements(parameter: Any) -> tuple[list[int], Any] | None:
    """Return a key for each sampled element, and their values. A sparse tensor has none, and still trains."""
    try:
        local = _local(parameter.detach())
        offsets = (0,) * local.dim()
        if hasattr(parameter, "to_local"):
            [chunk] = parameter.__create_chunk_list__()  # Where torch.distributed.checkpoint puts the shard.
            offsets = tuple(chunk.offsets)
        keys, indexes = _positions(tuple(parameter.shape), offsets, tuple(local.shape))
        return keys, local.reshape(-1)[indexes].cpu()
    except Exception:
        return None


@lru_cache(maxsize=None)
def _positions(
    shape: tuple[int, ...], offsets: tuple[int, ...], sizes: tuple[int, ...]
) -> tuple[list[int], list[int]]:
    """Return the keys of the sampled positions that lie in a shard, and their indexes in its flat form."""
    keys, indexes, length = [], [], math.prod(shape)
    # An odd stride does not keep to one column of a matrix.
    for position in range(0, length, length // _ELEMENTS | 1):
        rest, index, stride = position, 0, 1
        for whole, offset, size in reversed(list(zip(shape, offsets, sizes))):
            rest, coordinate = divmod(rest, whole)
            if not offset <= coordinate < offset + size:
                break
            index, stride = index + (coordinate - offset) * stride, stride * size
        else:
            keys.append(hash((shape, position)))
            indexes.append(index)
    return keys, indexes


class InputRecorder:
    """Records the first input of each outermost module call whose output gets a gradient.

    The model's inputs show what was trained on, whatever loader there is and however far it reads ahead.
    Waiting for the gradient leaves out evaluation and warm-up passes.
    """

    def __init__(self) -> None:
        self._is_in_call = False
        self._calls: list[_ForwardCall] = []
        self._begins_epoch = self._reads_dataset = False
        self._is_synthetic = True
        self._random_states: list[Any] = []
        """The random states as the last step left them, until the next one's inputs are seen."""

    def end_step(self) -> tuple[tuple[int, ...], bool, bool]:
        """Return the step's `samples`, `begins_epoch` and `is_synthetic`, as in `drill_markers.Sketch`."""
        trained = [each for each in self._calls if each.has_gradient]
        # A script may call several modules. Later ones get positions, noise or the first one's features.
        samples = min_hash(row for each in trained if each.module == trained[0].module for row in each.rows)
        begins_epoch, self._calls, self._begins_epoch = self._begins_epoch, [], False
        self._random_states = _random_states() if self._is_synthetic else []
        return samples, begins_epoch, self._is_synthetic and bool(samples)

    def wrap_modules(self, nn: Any) -> None:
        """Wrap `Module.__call__`.

        A global hook would miss keyword arguments, and makes torch.compile warn.
        """
        torch, call = sys.modules["torch"], nn.Module.__call__
        is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)
        untraced = getattr(torch, "_disable_dynamo", lambda function: function)
        record = untraced(InputRecorder._record)
        await_gradient = untraced(_ForwardCall.await_gradient)

        @wraps(call)
        def recorded(module: Any, /, *arguments: Any, **options: Any) -> Any:
            if is_compiling() or self._is_in_call or not torch.is_grad_enabled():
                return call(module, *arguments, **options)
            entry, self._is_in_call = record(self, module, (arguments, options)), True
            try:
                output = call(module, *arguments, **options)
            finally:
                self._is_in_call = False
            if entry:
                await_gradient(entry, output)
            return output

        nn.Module.__call__ = recorded

    def wrap_loaders(self, dataloader: Any) -> None:
        fetch = dataloader._BaseDataLoaderIter.__next__

        @wraps(fetch)
        def recorded(iterator: Any) -> Any:
            batch = fetch(iterator)
            self._begins_epoch |= getattr(iterator, "_num_yielded", None) == 1
            self._reads_dataset |= hasattr(getattr(iterator, "_dataset", None), "__len__")
            return batch

        dataloader._BaseDataLoaderIter.__next__ = recorded

    def _record(self, module: Any, inputs: Any) -> _ForwardCall | None:
        torch = sys.modules["torch"]
        with suppress(Exception):  # A kind of tensor that cannot be read must train all the same.
            # Copying to the host would break the capture of a CUDA graph.
            if torch.jit.is_tracing() or (
                torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            ):
                return None
            batch = next(each for each in _tensors(inputs) if each.dim())
            if batch.grad_fn is None:  # Otherwise it is another module's output.
                if states := self._random_states:
                    self._random_states = []
                    self._is_synthetic = not self._reads_dataset and _has_drawn(batch.numel(), states)
                self._calls.append(_ForwardCall(id(module), _hash_rows(batch.detach())))
                return self._calls[-1]
        return None


class _ForwardCall:
    def __init__(self, module: int, rows: tuple[int, ...]) -> None:
        self.module, self.rows, self.has_gradient = module, rows, False

    def await_gradient(self, output: Any) -> None:
        with suppress(Exception):
            for each in _tensors(output):
                if each.grad_fn is not None:
                    each.register_hook(self._on_gradient)

    def _on_gradient(self, _: Any) -> None:
        self.has_gradient = True


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, sys.modules["torch"].Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)


def _hash_rows(batch: Any) -> tuple[int, ...]:
    batch = _local(batch)
    rows = batch.reshape(len(batch) if batch.dim() > 1 and len(batch) <= _MAX_ROWS else 1, -1)
    rows = rows[:, :: rows.shape[1] // _ELEMENTS_PER_ROW | 1].cpu().contiguous()
    if type(rows) is not sys.modules["torch"].Tensor:  # A subclass may have no memory of its own.
        return ()
    size = rows.shape[1] * rows.element_size()
    content = ctypes.string_at(rows.data_ptr(), len(rows) * size)
    digests = (hashlib.blake2b(content[at : at + size], digest_size=5) for at in range(0, len(content), size))
    return min_hash(int.from_bytes(each.digest(), "big") for each in digests)


def _random_states() -> list[Any]:
    torch = sys.modules["torch"]
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def _has_drawn(count: int, earlier: list[Any]) -> bool:
    """Return whether torch has generated `count` random numbers since, or any at all on the GPU.

    Sampling and most augmentations take far fewer numbers than the batch has elements.
    """
    torch, now = sys.modules["torch"], _random_states()
    if any(not old.equal(new) for old, new in zip(earlier[1:], now[1:])):
        return True

    def draws(state: Any, length: int) -> Any:
        generator = torch.Generator().set_state(state)
        return torch.empty(length, dtype=torch.int32, device="cpu").random_(generator=generator)

    return not (draws(earlier[0], min(count, _MAX_DRAWS)) == draws(now[0], 1)).any()
