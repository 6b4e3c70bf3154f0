"""What a local job takes from the program that submits it: its Python, folder and GPUs."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from torchrelay.model.errors import TorchrelayError
from torchrelay.store import Caller


def describe_caller() -> Caller:
    try:
        folder = str(Path.cwd())
        folder.encode()
    except (OSError, UnicodeError):
        raise TorchrelayError(
            "the working folder is gone, or its name is not UTF-8; change to another"
        ) from None
    return Caller(folder=folder, python=_training_python(), gpus=_visible_gpus())


def search_path(caller: Caller) -> str:
    """PATH as if the caller's Python environment were active, so that `torchrun` is its own."""
    return os.pathsep.join([str(Path(caller.python).parent), os.environ.get("PATH", os.defpath)])


def _training_python() -> str:
    """Ours if it has torch. Installed by pipx or the like it has none, and the one on PATH is meant."""
    if "torch" in sys.modules or find_spec("torch"):
        return sys.executable
    found = shutil.which("python") or shutil.which("python3")
    return str(Path(found).absolute()) if found else sys.executable


def _visible_gpus() -> tuple[str, ...]:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None:
        # CUDA's own entries are indexes or UUIDs; "-1" and "none" hide every GPU.
        entries = (entry.strip() for entry in chosen.split(","))
        return tuple(entry for entry in entries if entry.isdecimal() or entry.startswith(("GPU-", "MIG-")))
    try:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(map(str, range(sum(line.startswith(b"GPU ") for line in listing.stdout.splitlines()))))
