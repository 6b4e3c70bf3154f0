"""Build the stand-in for NVML."""

import subprocess
from pathlib import Path


def build_nvml(folder):
    """Returns the directory for LD_LIBRARY_PATH."""
    source, library = Path(__file__).with_suffix(".c"), folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-w", "-shared", "-fPIC", "-o", library, source], check=True)
    return str(folder)
