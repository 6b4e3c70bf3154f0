"""Random generators: Python's, torch's, and NumPy's and CUDA's where the script uses them."""

from __future__ import annotations

import ctypes
import hashlib
import random
import sys
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import torch

from torchrelay.train.runtime.digests import digest
from torchrelay.train.runtime.ranks import RankGroup

_STREAMS = ("python", "torch", "numpy", "cuda")
_MT19937_BYTES = 625 * 4  # The keys and the position.


def derive_seed(*parts: object) -> int:
    """Return a seed that is the same on every machine and in every release: data orders depend on it."""
    hashed = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(hashed[:8], "big") >> 1


class RandomState:
    """The global generators. `device` is the model's, which a script need not have made the current one."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.gpu = device if device and device.type == "cuda" else torch.device("cuda")

    def state_dict(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "torch": torch.get_rng_state()}
        if numpy := sys.modules.get("numpy"):
            kind, keys, *rest = numpy.random.get_state()
            state["numpy"] = (kind, keys.tolist(), *rest)  # A pickled array ties itself to NumPy's version.
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            state["cuda"] = torch.cuda.get_rng_state(self.gpu)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "python" in state:
            random.setstate(state["python"])
        if "torch" in state:
            torch.set_rng_state(state["torch"])
        if "numpy" in state and (numpy := sys.modules.get("numpy")):
            numpy.random.set_state(state["numpy"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"], self.gpu)

    def load_resized(
        self, saved: Sequence[dict[str, Any]], ranks: RankGroup, seed: int, replica: int | None = None
    ) -> None:
        """Set the generators from every old rank's state, at another number of ranks. It is a collective.

        Call it while they are as the script seeded them. `replica` is the data-parallel rank, if known.
        """
        own = {stream: digest(state) for stream, state in self.state_dict().items()}
        live = ranks.gather_and_broadcast(lambda: own, list)
        for stream in saved[0]:
            before, now = [digest(each.get(stream)) for each in saved], [each.get(stream) for each in live]
            group = group_to_reseed(before, now, ranks.rank, replica)
            if group is None:
                self.load_state_dict({stream: saved[0][stream]})
            elif stream != "cuda":
                seed_globally({stream: derive_seed(seed, stream, group)})
            elif torch.cuda.is_available():
                torch.cuda.manual_seed_all(derive_seed(seed, stream, group))


def group_to_reseed(
    saved: Sequence[object], live: Sequence[object], rank: int, replica: int | None
) -> int | None:
    """Return None if a generator is to be restored after a resize, and else a number to reseed it by.

    `saved` and `live` tell its states apart, by old and new rank. One that was equal on all ranks stays so,
    as for a shared shuffle. Ranks that the script seeds alike, as in a tensor-parallel group, get one number.
    """
    is_seeded_apart = len(set(live)) > 1
    if len(set(saved)) == 1 and (len(saved) > 1 or not is_seeded_apart):
        return None
    if is_seeded_apart:
        return live.index(live[rank])
    return replica if replica is not None and len(set(saved)) < len(saved) else rank


def draw_seeds() -> dict[str, int]:
    """Draw a seed from each global generator, so that ranks whose generators are equal get equal seeds."""
    seeds = {"python": random.getrandbits(62), "torch": int(torch.randint(2**62, (), device="cpu"))}
    numpy = sys.modules.get("numpy")
    return {**seeds, "numpy": int(numpy.random.randint(2**31)) if numpy else 0, "cuda": seeds["torch"]}


def all_seeds(seed: int) -> dict[str, int]:
    return {stream: derive_seed(seed, stream) for stream in _STREAMS}


def seed_globally(seeds: dict[str, int], offset: int = 0) -> None:
    if "python" in seeds:
        random.seed(seeds["python"] + offset)
    if "torch" in seeds:
        torch.default_generator.manual_seed(seeds["torch"] + offset)
    if "numpy" in seeds and (numpy := sys.modules.get("numpy")):
        numpy.random.seed((seeds["numpy"] + offset) % 2**32)
    if "cuda" in seeds and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed(seeds["cuda"] + offset)


@contextmanager
def seeded(seeds: dict[str, int], offset: int) -> Iterator[None]:
    """Seed the global generators for the block, and then put them back as they were."""
    numpy, has_cuda = sys.modules.get("numpy"), torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    python, cpu = random.getstate(), torch.get_rng_state()
    restore_numpy = _fork_numpy(numpy) if numpy else None
    gpu = torch.cuda.get_rng_state() if has_cuda else None
    seed_globally(seeds, offset)
    try:
        yield
    finally:
        random.setstate(python)
        torch.set_rng_state(cpu)
        if restore_numpy:
            restore_numpy()
        if gpu is not None:
            torch.cuda.set_rng_state(gpu)


def _fork_numpy(numpy: Any) -> Callable[[], None]:
    """Return what puts NumPy's global generator back as it is now. It must be seeded meanwhile.

    It copies the memory, since `get_state` and `set_state` take 25 µs each, which is too much for every step.
    """
    generator = numpy.random.mtrand._rand._bit_generator
    if type(generator) is not numpy.random.MT19937:
        return partial(numpy.random.set_state, numpy.random.get_state(legacy=False))
    address = generator.ctypes.state_address
    memory, normal = ctypes.string_at(address, _MT19937_BYTES), numpy.random.standard_normal()
    if ctypes.string_at(address, _MT19937_BYTES) == memory:  # It was the second of a pair, kept elsewhere.
        return partial(numpy.random.set_state, (*numpy.random.get_state()[:3], 1, normal))

    def restore() -> None:
        numpy.random.seed(0)  # To forget half a pair.
        ctypes.memmove(address, memory, _MT19937_BYTES)

    return restore


def is_generator(value: object) -> bool:
    """Return whether it is a random generator of torch, Python or NumPy that has a state."""
    numpy = sys.modules.get("numpy.random")
    kinds = (torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def generator_state(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed_generator(generator: Any, seed: int) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)
