"""The global random generators: Python's, torch's, and NumPy's and CUDA's where the script uses them."""

from __future__ import annotations

import hashlib
import random
import sys
from typing import Any

import torch


def derive_seed(*parts: object) -> int:
    """The same on every machine and in every release: a resumed epoch's order depends on it."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


class RandomState:
    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu

    def state_dict(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "torch": torch.get_rng_state()}
        if numpy := sys.modules.get("numpy"):
            kind, keys, *rest = numpy.random.get_state()
            state["numpy"] = (kind, keys.tolist(), *rest)  # A pickled array ties itself to NumPy's version.
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            state["cuda"] = torch.cuda.get_rng_state(self._gpu)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        torch.set_rng_state(state["torch"])
        if "numpy" in state and (numpy := sys.modules.get("numpy")):
            numpy.random.set_state(state["numpy"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"], self._gpu)


def reseed(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
