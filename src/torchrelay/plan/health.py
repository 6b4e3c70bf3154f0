"""Repeat on the job what its pods report, so that `kubectl describe` of the job tells why it is stuck."""

from torchrelay.model.job import MAIN_CONTAINER
from torchrelay.model.status import NORMAL, WARNING, Event
from torchrelay.plan.draft import Draft


def report(draft: Draft) -> None:
    for _, pod in draft.members:
        uid = pod.metadata.uid
        for reason, message in pod.troubles():
            draft.events.append(
                Event(type=WARNING, reason=reason, message=f"Pod {pod.name}: {message}", subject=uid)
            )
        if ending := pod.exit_of(MAIN_CONTAINER):
            message = f"Pod: {draft.job.namespace}.{pod.name} exited with code {ending.exit_code}"
            draft.events.append(Event(type=NORMAL, reason="ExitedWithCode", message=message, subject=uid))
