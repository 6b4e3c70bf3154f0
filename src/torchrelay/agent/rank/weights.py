"""A cheap sample of the parameters that an optimizer trains on this rank."""

from __future__ import annotations

import sys
from typing import Any

_TENSORS = 12
_ELEMENTS = 24


class Sample:
    """Python's hash of numbers is the same in every process."""

    def __init__(self, optimizer: Any) -> None:
        trained = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        # From the end: the last layers move at every step, and an embedding's rows may not.
        chosen = [_local(each.detach()) for each in trained[:: -_stride(len(trained), _TENSORS)]]
        self._parts = [part for part in map(_elements, chosen) if part is not None]
        self._trained = trained
        self.layout = hash(tuple(tuple(each.shape) for each in chosen))
        self.fingerprint = hash(tuple(value for part in self._parts for value in part.tolist()))

    @property
    def count(self) -> int:
        """Of all the weights that it was taken from."""
        return sum(_local(each.detach()).numel() for each in self._trained)

    @property
    def is_rounded(self) -> bool:
        """As after loading a checkpoint that was written in half precision."""
        torch = sys.modules["torch"]
        wide = [part for part in self._parts if part.dtype in (torch.float32, torch.float64)]
        return bool(wide) and any(
            all(part.to(narrow).to(part.dtype).equal(part) for part in wide)
            for narrow in (torch.float16, torch.bfloat16)
        )


def is_idle_step(optimizer: Any) -> bool:
    """All its gradients are zero: it only creates the optimizer's state, as in DCP's `get_state_dict`."""
    gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
    dense = [_local(each) for each in gradients if each is not None and not each.is_sparse]
    return bool(dense) and not any(each.any() for each in dense)


def _local(tensor: Any) -> Any:
    """Reading more of a DTensor than this rank's shard would be a collective."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _elements(tensor: Any) -> Any:
    """None for a kind that cannot be read so, such as a sparse one. It must train all the same."""
    try:
        return tensor.reshape(-1)[:: _stride(tensor.numel(), _ELEMENTS)].cpu()
    except Exception:
        return None


def _stride(length: int, wanted: int) -> int:
    """Odd, so that it does not keep to one column of a matrix."""
    return length // wanted | 1
