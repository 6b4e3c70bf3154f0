"""Give each fork the random numbers that a cold start would get."""

from __future__ import annotations

import gc
import random
import sys
import weakref
from contextlib import contextmanager
from typing import Any, Iterator

from torchrelay.agent.forkserver import ColdStartRequired

_CHOSEN_SEEDS = range(2**24)
"""torch's own is either random in 64 bits, or a larger constant."""
_LEAST_ENTROPY = 2**96
"""NumPy takes 128 bits from the system when it is given no seed."""

_unseeded: weakref.WeakValueDictionary[int, random.Random] = weakref.WeakValueDictionary()
_unseeded_of_numpy: list[Any] = []


@contextmanager
def watched() -> Iterator[None]:
    """Record the unseeded generators that imports create. Require a cold start if they seed a global one."""
    seed_instance, seed_global = random.Random.seed, random.seed
    seeds = []

    def noting_instance(generator: random.Random, a: Any = None, *more: Any, **named: Any) -> None:
        _unseeded.pop(id(generator), None)
        if a is None:
            _unseeded[id(generator)] = generator
        seed_instance(generator, a, *more, **named)

    def noting_global(a: Any = None, *more: Any, **named: Any) -> None:
        seeds.append(a)
        seed_global(a, *more, **named)

    random.Random.seed, random.seed = noting_instance, noting_global  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        random.Random.seed, random.seed = seed_instance, seed_global  # type: ignore[method-assign]
    torch, numpy_random = sys.modules.get("torch"), sys.modules.get("numpy.random")
    is_seeded = {
        "torch": torch and torch.initial_seed() in _CHOSEN_SEEDS,
        "NumPy": numpy_random and not _has_entropy(numpy_random.mtrand._rand._bit_generator),
        "random": seeds and seeds[-1] is not None,
    }
    for name in filter(is_seeded.get, is_seeded):
        raise ColdStartRequired(f"an import seeds {name}, which a fork would undo")
    if numpy_random:
        found = (each for each in gc.get_objects() if issubclass(type(each), numpy_random.BitGenerator))
        _unseeded_of_numpy[:] = filter(_has_entropy, found)


def reseed() -> None:
    """Reseed every unseeded generator. `random` does so by itself, and CUDA's do not exist yet."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    for generator in list(_unseeded.values()):
        generator.seed()
    for bits in _unseeded_of_numpy:
        bits.state = type(bits)().state
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # It also keeps a normal sample for its next call.


def _has_entropy(bits: Any) -> bool:
    entropy = getattr(bits._seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= _LEAST_ENTROPY
