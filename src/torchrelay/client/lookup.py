"""Resolve the label selectors, pod names and container names that users give."""

import re
from collections.abc import Callable, Mapping

from torchrelay.client.info import Instance, JobInfo
from torchrelay.dialects.kubeflow.dialect import KUBEFLOW
from torchrelay.jobspec.arena import SYNC_CONTAINER
from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.pod import ContainerStatus
from torchrelay.model.validation import is_label_value, is_qualified_name

Matcher = Callable[[Mapping[str, str]], bool]
_KEY = r"(?P<key>[^\s!=(),]+)"
_FORMS = (
    rf"(?P<negated>!)?\s*{_KEY}",
    rf"{_KEY}\s*(?:(?P<negated>!)=|==?)\s*(?P<values>[^\s,]*)",
    rf"{_KEY}\s+(?P<negated>not)?in\s*\((?P<values>[^()]+)\)",
)


class NotStarted(NotFound):
    """The container has no log yet, but may get one."""


def find_instance(job: JobInfo, instance: str | None) -> Instance:
    """Find a pod by its name, with or without the job's prefix, or else the chief.

    A replica's name means its newest pod.
    """
    name = instance or job.chief_name
    spellings = {name, f"{job.name}-{name}"}
    if found := next((each for each in job.instances if {each.name, each.replica} & spellings), None):
        return found
    if not name:
        raise NotFound(f"job {job.name} has no pods; 'why {job.name}' says why")
    if not spellings & {*job.pod_names, job.ai_master_name or None}:
        raise NotFound(f"job {job.name} has no pod {name!r}; 'get {job.name}' lists its pods")
    if job.finished:
        has_policy = job.manifest["kind"] == KUBEFLOW.KIND
        advice = "cleanPodPolicy None keeps pods" if has_policy else f"see 'why {job.name}'"
        raise NotFound(f"job {job.name} has finished and its pod {name} is gone; {advice}")
    raise NotStarted(f"pod {name} does not exist yet (the job is {job.state}); try again, or use 'logs -f'")


def gone_replica(job: JobInfo, instance: str | None) -> str:
    """Return the name of the replica that is meant, by default the chief, if it has no pod. Else nothing."""
    name = instance or job.chief_name
    spellings = [name, f"{job.name}-{name}"]
    if any({each.name, each.replica}.intersection(spellings) for each in job.instances):
        return ""
    return next(
        (each for each in spellings if re.fullmatch(rf"{re.escape(job.name)}-(master|worker)-\d+", each)), ""
    )


def find_same_pod(job: JobInfo, known: Instance) -> Instance:
    """Find the pod with the same UID, and never its replacement."""
    for each in job.instances:
        if each.pod.metadata.uid == known.pod.metadata.uid:
            return each
    raise NotFound(f"pod {known.name} is gone")


def find_container(instance: Instance, name: str) -> ContainerStatus | None:
    """Return a container's status, or None while the pod reports none."""
    status = instance.pod.container(name)
    if status is None and instance.pod.containers:
        names = ", ".join(each.name for each in instance.pod.containers)
        raise NotFound(f"pod {instance.name} has no container {name!r}; use one of {names}")
    return status


def choose_container(job: JobInfo, found: Instance, container: str | None, *, follow: bool) -> str:
    """Return the container whose log to show, by default the training container.

    Until that starts it is the code sync. With `follow`, the code sync is shown only if it fails.
    """
    name = container or found.container
    status = find_container(found, name)
    if status and status.has_started:
        return name
    sync = None if container else found.pod.container(SYNC_CONTAINER)
    if sync and sync.has_started:
        ending = sync.state.terminated
        is_failing = ending.exit_code if ending else sync.restart_count or sync.state.waiting
        if not follow or found.pod.ended or (is_failing and not job.finished):
            return SYNC_CONTAINER
    why = "; ".join(found.problems) or found.status
    if job.finished or found.pod.ended:
        raise NotFound(f"container {name} of pod {found.name} never started ({why}); see 'get {job.name}'")
    raise NotStarted(f"container {name} of pod {found.name} has not started ({why}); wait for it with -f")


def parse_selector(text: str) -> Matcher:
    """Parse a label selector, such as `sweep=lr,seed in (1,2),!draft`.

    An empty one is refused: coming from an unset shell variable, it would select every job.
    """
    tests = [_read_term(term.strip(), text) for term in re.split(r",(?![^()]*\))", text)]
    return lambda labels: all(test(labels) for test in tests)


def _read_term(term: str, selector: str) -> Matcher:
    if found := next(filter(None, (re.fullmatch(form, term) for form in _FORMS)), None):
        key, negated, listed = found["key"], bool(found["negated"]), found.groupdict().get("values")
        values = [value.strip() for value in (listed or "").split(",")]
        if is_qualified_name(key) and all(map(is_label_value, values)):
            return lambda labels: (key in labels and (listed is None or labels[key] in values)) != negated
    raise TorchrelayError(f"{selector!r} is not a label selector; write one like sweep=lr or 'seed in (1,2)'")
