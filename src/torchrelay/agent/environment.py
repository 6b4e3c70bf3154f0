"""The environment that torchrun would give each rank."""

from __future__ import annotations

from torchrelay.wire import Group


def rank_of(group: Group, local_rank: int) -> int:
    return group.pod_rank * group.ranks_per_pod + local_rank


def rank_environment(inherited: dict[str, str], group: Group, local_rank: int) -> dict[str, str]:
    rank, world_size = rank_of(group, local_rank), group.pods * group.ranks_per_pod
    defaults = {"PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if group.ranks_per_pod > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    fixed = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": group.pod_rank,
        "ROLE_RANK": rank,
        "ROLE_NAME": "default",
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": group.ranks_per_pod,
        "GROUP_WORLD_SIZE": group.pods,
        "ROLE_WORLD_SIZE": world_size,
        "MASTER_ADDR": group.master_host,
        "MASTER_PORT": group.master_port,
        "TORCHELASTIC_RUN_ID": group.run_id,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        # Rank 0 hosts the store.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {**defaults, **inherited, **{name: str(value) for name, value in fixed.items()}}
