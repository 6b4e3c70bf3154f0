"""Runs in a drill's ranks: take a cheap sample of the parameters that an optimizer trains."""

from __future__ import annotations

import math
import sys
from functools import lru_cache
from typing import Any

from torchrelay.protocol.drill_markers import min_hash

_ELEMENTS = 16
_HASH_MASK = 2**36 - 1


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
