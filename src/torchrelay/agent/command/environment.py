"""How many ranks a pod runs, and the environment that torchrun would give each."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING

from torchrelay.agent import processes
from torchrelay.agent.command.parser import RankCommand
from torchrelay.agent.rank import ATTEMPT_VARIABLES, WATCHED_VARIABLE
from torchrelay.protocol import resources
from torchrelay.protocol.launch import PER_DEVICE, TORCHRUN_VARIABLES, AgentSettings, ranks_per_pod
from torchrelay.protocol.variables import ATTEMPT_VARIABLE, NODE_VARIABLE, STOP_VARIABLE, UNSAVED_VARIABLE

if TYPE_CHECKING:
    from torchrelay.protocol.messages import Assignment

_COUNT_DEVICES = """
import sys, torch
count = torch.cuda.device_count() or getattr(torch, "accelerator", torch.cuda).device_count()
with open(sys.argv[1], "w") as file:
    file.write(str(count))
"""


def needs_device_count(command: RankCommand, settings: AgentSettings) -> bool:
    return settings.counts_gpus and _nproc_per_node(command, settings) in PER_DEVICE


def ranks_to_start(command: RankCommand, settings: AgentSettings) -> int:
    """Return how many processes the agent starts. A launcher that the command runs itself counts as one."""
    return 1 if command.runs_launcher else training_processes(command, settings)


def pod_environment(
    command: RankCommand, settings: AgentSettings, ranks: int, bundle: Path
) -> dict[str, str]:
    """Return the variables that all ranks and attempts share.

    The fork server gets them too, for libraries that read them at import.
    """
    defaults = {"PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if ranks > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    given = {**defaults, **os.environ, **command.assigned}
    shared = {
        name: value for name, value in given.items() if name not in {*ATTEMPT_VARIABLES, WATCHED_VARIABLE}
    }
    shared["PYTHONPATH"] = os.pathsep.join(filter(None, [str(bundle / "site"), shared.get("PYTHONPATH")]))
    if command.runs_launcher:
        # The launcher is to meet its peers where the attempt says, and to leave restarts to the job.
        shared = {
            name: shared[name] for name in shared if not name.startswith(("PET_RDZV_", "PET_STANDALONE"))
        }
        return {
            **shared,
            "PET_NPROC_PER_NODE": str(training_processes(command, settings)),
            "PET_MAX_RESTARTS": "0",
        }
    return {
        **shared,
        **({"LOCAL_RANK": "0"} if ranks == 1 else {}),
        "LOCAL_WORLD_SIZE": str(ranks),
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": settings.job_uid,
        # Rank 0 hosts the store.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def attempt_environment(
    command: RankCommand, attempt: int, assignment: Assignment, local_rank: int
) -> dict[str, str]:
    """Return the variables that differ between ranks or attempts."""
    rank = assignment.first_rank + local_rank
    variables: dict[str, object] = {
        "RANK": rank,
        "WORLD_SIZE": assignment.world_size,
        "GROUP_RANK": assignment.pod_rank,
        "GROUP_WORLD_SIZE": assignment.pods,
        "MASTER_ADDR": assignment.master_host,
        "MASTER_PORT": assignment.master_port,
        "TORCHELASTIC_RESTART_COUNT": attempt - 1,
        "TORCHELASTIC_MAX_RESTARTS": assignment.max_restarts,
        ATTEMPT_VARIABLE: attempt,
        NODE_VARIABLE: assignment.node,
    }
    if assignment.has_unsaved_snapshot:
        variables[UNSAVED_VARIABLE] = 1
    if assignment.stops_at_once:
        variables[STOP_VARIABLE] = 1
    if command.runs_launcher:
        variables.update(NNODES=assignment.pods, NODE_RANK=assignment.pod_rank)
    else:
        variables.update(LOCAL_RANK=local_rank, ROLE_RANK=rank, ROLE_WORLD_SIZE=assignment.world_size)
    for name, source in TORCHRUN_VARIABLES.items():
        if command.runs_launcher or name in os.environ:
            variables[name] = variables[source]
    return {name: str(value) for name, value in variables.items()}


def _nproc_per_node(command: RankCommand, settings: AgentSettings) -> str:
    inherited = {**os.environ, **command.assigned}.get("PET_NPROC_PER_NODE", "")
    return command.nproc_per_node or settings.nproc_per_node or inherited


def training_processes(command: RankCommand, settings: AgentSettings) -> int:
    """Return how many processes train in the pod, whether the agent or a launcher starts them."""
    cores = settings.cores or resources.usable_cores()
    return ranks_per_pod(_nproc_per_node(command, settings), devices=settings.gpus, cores=cores)


def start_device_count(command: RankCommand, environment: dict[str, str], result: Path, log: int) -> int:
    """Start a child that writes the number of accelerators to `result`, and return its pid.

    A child asks torch: the agent has none, and the fork server cannot fork once it initialises CUDA.
    """
    result.write_bytes(b"")
    return processes.spawn(
        [command.python(environment), "-c", _COUNT_DEVICES, str(result)],
        env=environment,
        cwd=command.directory or None,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
    )
