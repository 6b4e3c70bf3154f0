"""Collect the ranks' stack traces from each pod's agent."""

from concurrent.futures import ThreadPoolExecutor

import msgspec

from torchrelay.client.backend import Backend
from torchrelay.client.info import Instance, JobInfo
from torchrelay.dialects import registry
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.meta import Record
from torchrelay.protocol.messages import RankProgress, Stack

_AT_ONCE = 16


class RankStack(Record, frozen=True):
    """One rank's stack traces. If `rank` is None, the pod's agent could not be reached."""

    pod: str = ""
    node: str = ""
    rank: int | None = None
    frames: tuple[str, ...] = ()
    """The main thread's, innermost first."""
    text: str = ""
    """All threads."""
    problem: str = ""
    step: int | None = None
    optimizer_steps: int = 0
    collectives: dict[str, int] = {}
    """How many it has started in each of its process groups, by the group's name."""
    in_flight: bool | None = None
    """Whether one of them has not finished. None if that is unknown."""

    def as_stack(self) -> Stack:
        assert self.rank is not None
        progress = RankProgress(self.rank, self.step, self.optimizer_steps)
        return Stack(
            self.rank, list(self.frames), self.problem, self.text, progress, self.collectives, self.in_flight
        )


def read_stacks(backend: Backend, info: JobInfo, instances: list[Instance]) -> list[RankStack]:
    job = registry.to_job(info.manifest)
    if not job.supervised:
        raise TorchrelayError(
            f"job {job.name} has no agent to ask; start it with 'run' or 'submit --supervise'"
        )

    def ask(instance: Instance) -> list[RankStack]:
        try:
            answer = backend.ask_agent(instance.pod, job.role_of(instance.replica), "stacks")
            return [_located(each, instance) for each in msgspec.json.decode(answer, type=list[Stack])]
        except (TorchrelayError, msgspec.DecodeError) as error:
            return [RankStack(pod=instance.name, node=instance.node, problem=f"cannot be asked: {error}")]

    running = [each for each in instances if each.trains and each.is_running]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        stacks = [stack for answer in pool.map(ask, running) for stack in answer]
    if not stacks:
        raise TorchrelayError(
            f"no rank of job {job.name} is running (it is {info.state}); see 'get {job.name}'"
        )
    return stacks


def _located(stack: Stack, instance: Instance) -> RankStack:
    progress = stack.progress or RankProgress(stack.rank)
    return RankStack(
        pod=instance.name,
        node=instance.node,
        rank=stack.rank,
        frames=tuple(stack.frames),
        text=stack.text,
        problem=stack.problem,
        step=progress.step,
        optimizer_steps=progress.optimizer_steps,
        collectives=stack.collectives,
        in_flight=stack.in_flight,
    )
