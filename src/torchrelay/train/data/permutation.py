"""The order of an epoch's samples, in time and memory that do not grow with the dataset."""

from __future__ import annotations

import torch

from torchrelay.train.runtime.rng import derive_seed

LARGEST_TABLE = 1 << 20
"""Up to so many samples, the whole permutation is held. Checkpoints depend on this and on all below."""
_ROUNDS = 8
_MULTIPLIER = 0x45D9F3B  # Odd, and small enough that no product overflows.
_LOW_32_BITS = 0xFFFFFFFF


class Permutation:
    """A seeded permutation of `range(size)`. A large one is a Feistel network, computed for each place.

    `as_table` holds it whole at any size, as trainings that began with format 1 did.
    """

    def __init__(self, size: int, seed: int, *, as_table: bool = False) -> None:
        self._size, self._table = size, None
        if as_table or size <= LARGEST_TABLE:
            self._table = torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu")
        self._half_bits = ((size - 1).bit_length() + 1) // 2
        self._keys = [derive_seed(seed, index) & _LOW_32_BITS for index in range(_ROUNDS)]

    def __getitem__(self, places: torch.Tensor) -> torch.Tensor:
        if self._table is not None:
            return self._table[places]
        indexes = self._encrypt(places)
        # The network permutes up to four times as many numbers. Those out of range go through it again.
        while len(outside := (indexes >= self._size).nonzero().flatten()):
            indexes[outside] = self._encrypt(indexes[outside])
        return indexes

    def _encrypt(self, numbers: torch.Tensor) -> torch.Tensor:
        mask = (1 << self._half_bits) - 1
        left, right = numbers >> self._half_bits, numbers & mask
        for key in self._keys:
            mixed = right ^ key
            for _ in range(2):
                mixed = (mixed ^ (mixed >> 16)) * _MULTIPLIER & _LOW_32_BITS
            left, right = right, left ^ ((mixed ^ (mixed >> 16)) & mask)
        return left << self._half_bits | right
