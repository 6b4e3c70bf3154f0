"""How a job's writes went, and the events that say so."""

from collections import Counter
from collections.abc import Iterator

from torchrelay.dialects.kubeflow.names import API_VERSION
from torchrelay.kube import ApiError
from torchrelay.kube.backoff import asked_delay
from torchrelay.model.job import Job
from torchrelay.model.status import NORMAL, WARNING, Event
from torchrelay.operator.writes import CREATE, JOB, PATCH, Write

_NAMES_IN_AN_EVENT = 12
_FAILURES_OF_A_KIND = 16


class Tally:
    def __init__(self) -> None:
        self.refusal: str | None = None
        """Why Kubernetes calls a child invalid. Trying again will not help."""
        self.pod_refusal: str | None = None
        """Why the API server refused a replica's pod. Empty if it took all, and None if it judged none."""
        self.retry_after = 0.0
        """The longest wait that the server asked for."""
        self._done: dict[tuple[str, str], list[str]] = {}
        self._problems: dict[tuple[str, str], Exception] = {}
        self._failures = Counter[tuple[str, str]]()

    @property
    def problem(self) -> Exception | None:
        return next(iter(self._problems.values()), None)

    def succeeded(self, write: Write) -> None:
        self._done.setdefault((write.verb, write.kind), []).append(write.name)
        if _creates_a_replica(write):
            self.pod_refusal = self.pod_refusal or ""

    def failed(self, write: Write, error: Exception) -> None:
        self._problems.setdefault((write.verb, write.kind), error)
        self._failures[write.verb, write.kind] += 1
        self.retry_after = max(self.retry_after, asked_delay(error))
        if write.is_vital and isinstance(error, ApiError) and _blames_the_object(error):
            self.refusal = self.refusal or error.message
        # A namesake that is on its way out, or a server that sheds load, says nothing about the pod.
        if _creates_a_replica(write) and isinstance(error, ApiError) and error.status not in (409, 429):
            self.pod_refusal = self.pod_refusal or error.message.removeprefix(
                f'pods "{write.name}" is forbidden: '
            )

    def is_hopeless(self, write: Write) -> bool:
        """A spent quota, or a server that sheds load, refuses each of a thousand pods alike."""
        return bool(self.retry_after) or self._failures[write.verb, write.kind] >= _FAILURES_OF_A_KIND

    def is_premature(self, write: Write) -> bool:
        """A job's annotations may say that its pods are marked, and no later plan would then mark them."""
        return (write.verb, write.kind) == (PATCH, JOB) and (PATCH, "Pod") in self._problems

    def events(self, job: Job, subject: str) -> Iterator[Event]:
        """One for each kind of write: one for each object would double the writes."""
        for (verb, kind), names in self._done.items():
            if verb != PATCH:
                listed = ", ".join(names[:_NAMES_IN_AN_EVENT])
                more = len(names) - _NAMES_IN_AN_EVENT
                message = f"{verb}d {kind.lower()}: {listed}{f' and {more} more' if more > 0 else ''}"
                # Kubeflow's operator gives a job's own deletion the reason of a pod's.
                noun = "Pod" if kind == JOB and job.api_version == API_VERSION else kind
                yield Event(type=NORMAL, reason=f"Successful{verb}{noun}", message=message, subject=subject)
        for (verb, kind), error in self._problems.items():
            yield Event(type=WARNING, reason=f"Failed{verb}{kind}", message=str(error))


def _creates_a_replica(write: Write) -> bool:
    return (write.verb, write.kind) == (CREATE, "Pod") and write.is_vital


def _blames_the_object(error: ApiError) -> bool:
    """Validation names a field. An admission policy's refusal does not, and may be lifted."""
    return error.status == 422 and any(cause.get("field") for cause in error.details.get("causes", ()))
