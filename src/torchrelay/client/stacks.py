"""Ask each pod's agent where its ranks are."""

from concurrent.futures import ThreadPoolExecutor

import msgspec

from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.place import Place
from torchrelay.dialects import manifests
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.meta import Record

_AT_ONCE = 16


class RankStack(Record, frozen=True):
    """With no rank, the pod's agent could not be asked."""

    pod: str = ""
    node: str = ""
    rank: int | None = None
    frames: tuple[str, ...] = ()
    """The main thread's, innermost first."""
    text: str = ""
    """All threads."""
    problem: str = ""


def read_stacks(place: Place, info: JobInfo, instances: list[Instance]) -> list[RankStack]:
    job = manifests.to_job(info.manifest)
    if not job.supervised:
        raise TorchrelayError(
            f"job {job.name} has no agent to ask; start it with 'run' or 'submit --supervise'"
        )
    roles = {replica.name: replica.role for replica in job.replicas()}

    def ask(instance: Instance) -> list[RankStack]:
        where = {"pod": instance.name, "node": instance.node}
        try:
            answer = place.ask_agent(instance.pod, roles.get(instance.replica, job.chief.role), "stacks")
            return [msgspec.convert(each | where, RankStack) for each in msgspec.json.decode(answer)]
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
