"""Digests that tell whether values are equal across ranks and attempts, without sending or keeping them."""

from __future__ import annotations

import hashlib
import io
import sys
import zlib
from itertools import islice
from typing import Any, Mapping

import torch

_SCALARS = {bool, int, float, str, bytes, type(None)}
_WORD_BYTES = 8
_ROW_WORDS = 1021  # Prime, so that no regular pattern of a tensor lines up with the rows.
_CACHED_ROWS = 128  # A megabyte, which the second sum finds in the processor's cache.
_SAMPLED_ITEMS, _SAMPLED_ELEMENTS, _SAMPLED_DEPTH = 8, 256, 5


def digest(value: Any) -> bytes:
    """Return a digest of a whole value. Unlike a pickle, it does not depend on identity or a set's order."""
    if isinstance(value, torch.Tensor) and type(value) is torch.Tensor and is_dense(value):
        return tensor_digest(value)
    if isinstance(value, (set, frozenset)):
        parts = sorted(map(digest, value))
    elif isinstance(value, Mapping):
        parts = sorted(digest(key) + digest(item) for key, item in value.items())
    elif type(value) in _SCALARS or (isinstance(value, (list, tuple)) and set(map(type, value)) <= _SCALARS):
        parts = [ascii(value).encode()]
    elif isinstance(value, (list, tuple)):
        parts = list(map(digest, value))
    elif isinstance(value, torch.Tensor):
        parts = [
            digest(value.dequantize() if value.is_quantized else value.to_dense().as_subclass(torch.Tensor))
        ]
    else:
        torch.save(value, buffer := io.BytesIO())  # A plain pickle would hold its tensors' addresses.
        parts = [buffer.getvalue()]
    return _hash(parts)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)


def sample_digest(value: Any, depth: int = _SAMPLED_DEPTH) -> int:
    """Return a digest of a few elements of a sample or a batch. It is cheap enough for every step."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, torch.Tensor):
        is_readable = value.device.type == "cpu" and is_dense(value)  # Reading from a GPU would wait for it.
        text = _bytes_of(_thinned(value.detach().reshape(-1))) if is_readable else str(value.shape).encode()
    elif numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype != object:
        text = _thinned(value.reshape(-1)).tobytes()
    elif isinstance(value, (str, bytes, int, float)):
        text = ascii(_thinned(value) if isinstance(value, (str, bytes)) else value).encode()
    elif not depth:
        text = b""
    elif isinstance(value, (list, tuple)):
        items = value[:: len(value) // _SAMPLED_ITEMS + 1]
        digests = (each if type(each) is int else sample_digest(each, depth - 1) for each in items)
        text = str([len(value), *digests]).encode()
    else:
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        text = str(sorted(sample_digest(each, depth - 1) for each in islice(fields.values(), 32))).encode()
    return zlib.crc32(text)


def _thinned(values: Any) -> Any:
    return values[:: len(values) // _SAMPLED_ELEMENTS | 1]


def tensor_digest(tensor: torch.Tensor, rows: torch.Tensor | None = None) -> bytes:
    """Return a digest of the sums of the rows and columns of a tensor's bytes, taken on its own device.

    `rows` are its `row_sums`, if the caller has them.
    """
    data = as_bytes(tensor)
    if (words := _words(data)) is None:
        summary = data if rows is None else rows
    else:
        columns, parts = words.new_zeros(_ROW_WORDS), []
        for block in torch.split(words, _CACHED_ROWS) if words.is_cpu else [words]:
            columns += block.sum(0)
            parts += [block.sum(1).view(torch.uint8)] if rows is None else []
        rest = [*parts, data[words.nbytes :]] if rows is None else [rows]
        summary = torch.cat([columns.view(torch.uint8), *rest])
    return _hash([str((tensor.dtype, tensor.shape)).encode(), _bytes_of(summary)])


def row_sums(data: torch.Tensor) -> torch.Tensor:
    """Reduce a tensor of bytes to a new one, with the sums of its rows and then what is left over."""
    if (words := _words(data)) is None:
        return data.clone()
    return torch.cat([words.sum(1).view(torch.uint8), data[words.nbytes :]])


def _words(data: torch.Tensor) -> torch.Tensor | None:
    rows = len(data) // (_WORD_BYTES * _ROW_WORDS)
    if rows < 4:
        return None
    end = rows * _WORD_BYTES * _ROW_WORDS
    body = data[:end].clone() if data.storage_offset() % _WORD_BYTES else data[:end]
    return body.view(torch.int64).view(rows, _ROW_WORDS)


def _hash(parts: list[bytes]) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=12).digest()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return its content as a flat tensor of bytes, which is a view if it can be."""
    flat = tensor.detach().resolve_conj().reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(
        torch.uint8
    )


def _bytes_of(tensor: torch.Tensor) -> bytes:
    """Return its content. NumPy would be the usual way, and need not be installed."""
    if not tensor.numel():
        return b""
    data = as_bytes(tensor)
    buffer = bytearray(len(data))
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(data)
    return bytes(buffer)
