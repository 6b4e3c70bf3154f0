"""How an agent is started, and what it finds in its directories.

PYTHON BUNDLE supervise SETTINGS COMMAND...      with the pod's UID in POD_UID_VARIABLE
PYTHON BUNDLE stacks SCRATCH                     prints the running ranks' Stacks as a JSON list
PYTHON BUNDLE pulse SCRATCH                      the same of their steps and phases
PYTHON BUNDLE strike SCRATCH ATTEMPT SIGNAL      sends SIGKILL, SIGSTOP or SIGCONT to the last of them
PYTHON BUNDLE debug SCRATCH RANK                 connects its input and output to that rank's pdb
PYTHON BUNDLE results SCRATCH                    writes the files that wait for `run` as a tar stream
PYTHON BUNDLE results-fetched SCRATCH            tells the agent that they have arrived
PYTHON BUNDLE receive-logs LOGDIR                in TensorBoard's pod, stores what the job's agents send

An argument of `supervise` that starts with ARGUMENT_PREFIX stands for the value of the variable of that name.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field

BUNDLE_FILE = "torchrelay.zip"
TOKEN_FILE = "token"
"""Beside the bundle."""
TERMINATION_FILE = "termination-log"
"""In the scratch directory: why the agent failed. It replaces the kubelet's file in a local job."""

POD_UID_VARIABLE = "TORCHRELAY_POD_UID"
ARGUMENT_PREFIX = "TORCHRELAY_ARGUMENT_"
SAVE_GRACE_VARIABLE = "TORCHRELAY_SAVE_GRACE"
DURABLE_VARIABLE = "TORCHRELAY_DURABLE"
"""In a pod, the mount points of the volumes that outlive it, joined by colons."""
CODE_VARIABLE = "TORCHRELAY_CODE"
"""A directory whose files, joined in the order of their names, are a .tar.gz of the job's code."""

LOG_RECEIVER_PORT = 6007

SETUP_FAILED = 78
"""The agent's exit code if it could not prepare the pod, and so never began to train."""
PER_DEVICE = ("", "auto", "gpu")
"""The values of `nprocPerNode` that ask for one rank for each device."""


TORCHRUN_VARIABLES = {
    "PET_NNODES": "GROUP_WORLD_SIZE",
    "PET_NODE_RANK": "GROUP_RANK",
    "PET_MASTER_ADDR": "MASTER_ADDR",
    "PET_MASTER_PORT": "MASTER_PORT",
}
"""torchrun's settings that change between attempts, each with the rank's variable of the same value."""


def placeholder(name: str) -> str:
    """Return what stands in a command for one of TORCHRUN_VARIABLES. A shell takes it for a plain word."""
    return f"@torchrelay.{name}@"


@dataclass(frozen=True)
class AgentSettings:
    """The SETTINGS argument of `supervise`, as JSON."""

    job_uid: str
    host: str
    port: int
    scratch: str
    """A writable directory of this pod's own."""
    fingerprint: str = ""
    """The SHA-256 of the coordinator's certificate, in hex. Empty for plain TCP, on loopback."""
    nproc_per_node: str = ""
    """What the job asks for: a number, `auto`, `cpu` or `gpu`. A torchrun command's own flag comes first."""
    needs_launcher: bool = False
    """Only a launcher starts that many. Any other command runs once in the pod, as in a TrainJob."""
    gpus: int = 0
    """The trainer's accelerators, of any make."""
    counts_gpus: bool = False
    """The pod's spec does not tell their number, so the agent is to count them."""
    cores: int = 0
    """The pod's share, if the agent cannot find that out by itself."""
    grace_seconds: float = 120
    """How long ranks get after the agent's own SIGTERM."""
    warm_start: bool = True
    preload: list[str] = field(default_factory=list)
    lingers: bool = False
    """Something else triggers the save, so an order can delay SIGTERM even if ranks report no steps."""
    expands: bool = False
    """`$(WORLD_SIZE)` and its like in the command are filled in at each attempt, as a new container's are."""
    logdir: str = ""
    log_receiver: str = ""
    """The host to which TensorBoard's files in `logdir` are copied, if any."""
    record: str = ""
    """The directory or URL of the job's record, if it has one."""
    pod_name: str = ""

    def as_argument(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"))


def ranks_per_pod(nproc_per_node: str, *, devices: int, cores: int) -> int:
    """Return how many ranks a pod runs. The agent starts that many, and the planner checks local jobs."""
    if nproc_per_node in PER_DEVICE:
        return max(devices, 1)
    if nproc_per_node == "cpu":
        return max(cores, 1)
    if not nproc_per_node.isdecimal() or int(nproc_per_node) < 1:
        raise ValueError(f"nproc-per-node is {nproc_per_node!r}; give a positive number, auto, cpu or gpu")
    return int(nproc_per_node)
