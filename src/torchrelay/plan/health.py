"""Repeat on the job what its pods report, so that `kubectl describe` of the job tells why it is stuck."""

from collections.abc import Iterator

from torchrelay.model.job import MAIN_CONTAINER
from torchrelay.model.pod import Pod
from torchrelay.model.status import NORMAL, WARNING, Event
from torchrelay.plan.draft import Draft

_ORDINARY_WAITS = ("", "ContainerCreating", "PodInitializing")


def report(draft: Draft) -> None:
    for _, pod in draft.members:
        uid = pod.metadata.uid
        for reason, message in troubles(pod):
            draft.events.append(
                Event(type=WARNING, reason=reason, message=f"Pod {pod.name}: {message}", subject=uid)
            )
        if ending := pod.exit_of(MAIN_CONTAINER):
            message = f"Pod: {draft.job.namespace}.{pod.name} exited with code {ending.exit_code}"
            draft.events.append(Event(type=NORMAL, reason="ExitedWithCode", message=message, subject=uid))


def troubles(pod: Pod) -> Iterator[tuple[str, str]]:
    """A reason and a message for each thing that keeps the pod from running."""
    for condition in pod.status.conditions:
        if condition.type == "PodScheduled" and condition.status == "False" and condition.reason:
            yield condition.reason, condition.message
    for container in pod.containers:
        waiting, ending = container.state.waiting, container.state.terminated
        if waiting and waiting.reason not in _ORDINARY_WAITS:
            yield (
                waiting.reason,
                f"container {container.name} is waiting: {waiting.message or waiting.reason}",
            )
        if ending and ending.exit_code:
            yield ending.reason or "Error", f"container {container.name} exited with code {ending.exit_code}"
