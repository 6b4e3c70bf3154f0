"""Find out whether this machine can run the checks, and build the environment for its jobs."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
WHEELS = Path(__file__).with_name("wheels")
CLI_PACKAGES = ("msgspec",)
"""The dependencies that the commands for local jobs import. The Makefile downloads the same."""

_PROBE = """
import json, torch, torch.distributed as dist
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
has_nccl = dist.is_available() and dist.is_nccl_available()
print(json.dumps([torch.__version__, torch.version.cuda, gpu, has_nccl]))
"""


class Unusable(Exception):
    """The machine lacks something that every check needs. The text says what, and what to do."""


def missing(*packages: str) -> list[str]:
    return [name for name in packages if not find_spec(name)]


def job_environment(directory: Path, device: str) -> dict[str, str]:
    """Return the variables that run the checkout's torchrelay locally, with its state in `directory`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TORCHRELAY_")}
    first_gpu = inherited.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    path = [str(CHECKOUT / "src"), *_install_wheels(directory / "packages"), inherited.get("PYTHONPATH", "")]
    return inherited | {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "TORCHRELAY_HOME": str(directory / "state"),
        "TORCHRELAY_LOCAL": "1",
        "CUDA_VISIBLE_DEVICES": first_gpu if device == "cuda" else "",
        "GPU_CHECK_DEVICE": device,
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # cuBLAS is deterministic only with this.
        # The watchdog otherwise waits a minute for flight recorder dumps before it ends the rank.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000",
        "TORCH_FR_DUMP_TEMP_FILE": str(directory / "flight-recorder-"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def describe_gpu() -> str:
    """Return the GPU's name and torch's version. A child asks, so that this process holds no GPU memory."""
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        raise Unusable(f"torch cannot look for a GPU: {reason}")
    version, cuda, gpu, has_nccl = json.loads(probe.stdout.splitlines()[-1])
    if not gpu:
        reason = "finds none" if cuda else "is built without CUDA"
        raise Unusable(
            f"no GPU: torch {version} {reason}. To check on the CPU, use `make gpu-check ARGS=--cpu`"
        )
    if not has_nccl:
        raise Unusable(f"torch {version} is built without NCCL. Install a build for Linux and CUDA")
    return f"{gpu}, with torch {version}"


def require_torch() -> None:
    if missing("torch"):
        raise Unusable(f"{sys.executable} has no torch. Set PYTHON to an interpreter that has it")


def _install_wheels(target: Path) -> list[str]:
    """Install what the command line lacks from the wheels in the checkout. Return the new path entries."""
    if not (names := missing(*CLI_PACKAGES)):
        return []
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-cache-dir"]
    if subprocess.run([*pip, "-f", WHEELS, "--target", target, *names], capture_output=True).returncode:
        version = "{}.{}".format(*sys.version_info)
        raise Unusable(
            f"{sys.executable} lacks {', '.join(names)}, and pip cannot install that from {WHEELS}. "
            f"On a machine with a network, run `make gpu-check-wheels GPU_PYTHON={version} "
            f"GPU_ARCH={os.uname().machine}`, and copy that directory here"
        )
    return [str(target)]
