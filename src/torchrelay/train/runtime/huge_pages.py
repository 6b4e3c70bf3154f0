"""Ask Linux for transparent huge pages. Page faults take longer than a copy into new memory does."""

from __future__ import annotations

import ctypes
import mmap

import torch

_HUGE_PAGE_BYTES = 2 << 20


def with_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Advise huge pages for a dense CPU tensor, and return it. Fill all of it, or that costs memory."""
    start = tensor.data_ptr() + -tensor.data_ptr() % _HUGE_PAGE_BYTES
    size = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
    if size > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        ctypes.pythonapi.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is not torch.Tensor or tensor.is_quantized or tensor.layout != torch.strided:
        return tensor.to("cpu", copy=True)
    return with_huge_pages(torch.empty_like(tensor, device="cpu")).copy_(tensor)
