"""Attach this terminal to the debugger of a paused rank, by an exec in its pod."""

from torchrelay.client.backend import Backend
from torchrelay.client.info import JobInfo
from torchrelay.dialects import registry
from torchrelay.model.errors import NotFound
from torchrelay.model.units import parse_indexes


def open_debugger(backend: Backend, info: JobInfo, rank: int | None) -> int:
    attempt = info.supervision and info.supervision.attempt
    if not (attempt and attempt.paused_ranks) or attempt.ended_at:
        raise NotFound(
            f"no rank of job {info.name} waits for a debugger; run it with --hold, or call breakpoint() in it"
        )
    paused = parse_indexes(attempt.paused_ranks)
    rank = min(paused) if rank is None else rank
    keys = [key for key, count in attempt.ranks_by_member.items() for _ in range(count)]
    if rank not in paused:
        raise NotFound(f"rank {rank} does not wait for a debugger; choose from {attempt.paused_ranks}")
    instance = next((each for each in info.instances if each.pod.metadata.uid.startswith(keys[rank])), None)
    if not (instance and instance.is_running):
        raise NotFound(f"the pod of rank {rank} is gone")
    job = registry.to_job(info.manifest)
    role = job.role_of(instance.replica)
    command = backend.agent_command(instance.pod, role, "debug", str(rank))
    return backend.attach(instance.pod, instance.container, command)
