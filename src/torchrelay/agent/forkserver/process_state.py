"""State that imports create and forks must not share: seeds, temporary directories and cached ranks."""

from __future__ import annotations

import gc
import os
import random
import sys
import tempfile
from contextlib import contextmanager
from typing import Any, Iterator
from weakref import WeakKeyDictionary, WeakValueDictionary

from torchrelay.agent.forkserver import ColdStartRequired

_CHOSEN_SEEDS = range(2**24)
"""torch's own is either random in 64 bits, or a larger constant."""
_MIN_ENTROPY = 2**96
"""NumPy takes 128 bits from the system when it is given no seed."""

_unseeded: WeakValueDictionary[int, random.Random] = WeakValueDictionary()
_unseeded_of_numpy: list[Any] = []
_unused_directories: WeakKeyDictionary[Any, tuple[tuple[Any, ...], dict[str, Any]]] = WeakKeyDictionary()
"""Each fork recreates these, since a shared one would be removed by the first rank to exit."""
# Each of these modules reads the variable at import, and keeps it in `rank_zero_only.rank`. `renew` sets it.
RANK_READERS = {
    "torchmetrics.utilities.prints": "LOCAL_RANK",
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
}


@contextmanager
def record() -> Iterator[None]:
    """Record the state that the block's imports create, for `renew`."""
    with _watch_generators(), _defer_temporary_directories():
        yield


def renew() -> None:
    """Give this fork state of its own. Its environment must already be the rank's."""
    _reseed_generators()
    for name, variable in RANK_READERS.items():
        if module := sys.modules.get(name):
            module.rank_zero_only.rank = int(os.environ[variable])
    for directory, (arguments, keywords) in list(_unused_directories.items()):
        directory.__init__(*arguments, **keywords)  # The object then names a new one, and removes it at exit.


@contextmanager
def _watch_generators() -> Iterator[None]:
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


def _reseed_generators() -> None:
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
    return isinstance(entropy, int) and entropy >= _MIN_ENTROPY


@contextmanager
def _defer_temporary_directories() -> Iterator[None]:
    """Remove each `TemporaryDirectory` that the block creates and never uses, as wandb's import does.

    One whose path was read stays, since a copy of the path could not be changed. The trial fork judges it.
    """
    kind: Any = tempfile.TemporaryDirectory
    initialize = kind.__init__

    def noting_initialize(directory: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(directory, *arguments, **keywords)
        if type(directory) is kind:
            _unused_directories[directory] = arguments, keywords

    def noting_look_up(directory: Any, name: str) -> Any:
        if name in ("name", "__dict__") and type(directory) is kind:
            _unused_directories.pop(directory, None)
        return object.__getattribute__(directory, name)

    kind.__init__, kind.__getattribute__ = noting_initialize, noting_look_up
    try:
        yield
    finally:
        kind.__init__ = initialize
        del kind.__getattribute__
        for directory in list(_unused_directories):
            directory.cleanup()
