"""Rules for a job that is not admitted: suspended, queued, waiting for its gang, or with its pods refused."""

import re

from torchrelay.dialects.registry import DIALECTS
from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.diagnosis import WAITING, Finding
from torchrelay.explain.facts import Facts, QueueEntry, latest
from torchrelay.explain.failure import problem_before_suspension
from torchrelay.model import kueue
from torchrelay.model.job import QUEUE_ANNOTATION, Role, pod_resources
from torchrelay.model.pod import RUNNING
from torchrelay.model.safe_text import count, short_list
from torchrelay.model.status import SUSPENDED
from torchrelay.model.units import format_quantity, parse_quantity

_NOT_READY = ("PodsReadyTimeout", "RequeuingLimitExceeded")
"""The suffixes of the reasons for which Kueue evicts a job that does not start."""
_PREREQUISITES = ("Pod", "Secret", "PodGroup", "NetworkPolicy")
"""Pods, and the kinds that are created before any pod."""


def suspended_or_queued(facts: Facts) -> Finding | None:
    """Explain a job that is suspended or waits in a queue."""
    job = facts.job
    if job.queued and facts.gpu_wait:
        return _awaits_gpus(facts)
    if job.queued:
        resource = f"{DIALECTS[job.api_version].PLURAL}.{DIALECTS[job.api_version].GROUP}"
        return Finding(
            kinds.QUEUE,
            "kube-queue has not admitted it",
            (f"It has the annotation {QUEUE_ANNOTATION}=true, which the queue removes",),
            "wait for its turn; if no kube-queue runs here, release it yourself",
            facts.kubectl("annotate", resource, job.name, f"{QUEUE_ANNOTATION}-"),
            WAITING,
        )
    if job.suspended and not facts.local and (facts.workload or kueue.is_submitted(job)):
        return _kueue(facts, facts.workload)
    if job.suspended:
        leaving = job.status.holds(SUSPENDED) and any(
            each.active for each in job.status.replica_statuses.values()
        )
        evidence = ("Its pods are still saving" if leaving else "",)
        return Finding(
            kinds.SUSPENDED, "it is suspended", evidence, "resume it", facts.command("resume"), WAITING
        )
    return None


def missing_pods(facts: Facts) -> Finding | None:
    """Explain why some of the job's pods have not been created."""
    lacking = facts.lacking_roles
    if not lacking:
        return None
    if finding := _awaits_gpus(facts) or _awaits_ai_master(facts) or _queued_gang(facts):
        return finding
    finding = _refusal(facts) or _exhausted_quota(facts, lacking[0])
    made = f"Pods made: {facts.job.size - len(lacking)} of {facts.job.size}"
    return finding.with_evidence(made) if finding else None


def initializing(facts: Facts) -> Finding | None:
    """Explain a job whose trainers wait for an initializer that runs."""
    dialect = DIALECTS[facts.job.api_version]
    for role in dialect.awaited_roles(facts.job):
        labels = dialect.role_labels(facts.job.name, role.name).items()
        for pod in facts.pods:
            if pod.phase == RUNNING and labels <= pod.metadata.labels.items():
                command = facts.command("logs", "-i", pod.name)
                cause = f"its trainers wait for {role.name} to finish"
                return Finding(kinds.COMING_UP, cause, (), "follow its log", command, WAITING, pod=pod.name)
    return None


def _awaits_gpus(facts: Facts) -> Finding | None:
    if not facts.gpu_wait:
        return None
    advice = "wait for its turn, or suspend or delete the other job"
    return Finding(kinds.QUEUE, f"it waits for GPUs: {facts.gpu_wait}", (), advice, verdict=WAITING)


def gated(facts: Facts) -> Finding:
    gates = short_list(each["name"] for each in facts.spec.get("schedulingGates", ())) or "a scheduling gate"
    advice = "wait for the controller that owns the gate to lift it"
    return Finding(kinds.QUEUE, f"its pods are held back by {gates}", (), advice, verdict=WAITING)


def incomplete_gang(facts: Facts) -> Finding:
    gang = next((each for each in facts.gangs if each.phase != "Running"), None)
    size = count(gang.fewest, "pod") if gang else "pods"
    is_unseen = gang is not None and not gang.phase
    return Finding(
        kinds.GANG,
        f"its gang of {size} has not been placed, and starts whole or not at all",
        (_gang_status(gang),) if gang else (),
        "ask the administrator whether the gang's scheduler runs"
        if is_unseen
        else "wait for room, or start it again with fewer --workers",
        facts.kubectl("describe", gang.resource, gang.name) if gang else (),
        WAITING,
    )


def _kueue(facts: Facts, workload: QueueEntry | None) -> Finding:
    queue = facts.job.metadata.labels.get(kueue.QUEUE_LABEL) or (workload.queue if workload else "")
    cause = f"Kueue has not admitted it to queue {queue}"
    if workload is None:
        hint = "" if "workloads" in facts.unread else "It has no Workload, so Kueue may not be running"
        command = facts.kubectl("get", "localqueues,workloads")
        return Finding(kinds.QUEUE, cause, (hint,), "check the queue", command, WAITING, queue)
    remarks = [
        f"{each.type}: {each.message}"
        for each in workload.conditions
        if each.message and each.type not in ("Admitted", "PodsReady")  # These add nothing.
        if (each.status == "True") == (each.type in ("Evicted", "Preempted"))
    ]
    evidence = tuple({line.partition(": ")[2]: line for line in remarks}.values())[:3]
    command = facts.kubectl("describe", workload.resource, workload.name)
    reasons = {each.reason for each in workload.conditions if each.type in ("Evicted", "Requeued")}
    if any(reason.endswith(_NOT_READY) for reason in reasons):
        problem = problem_before_suspension(facts.job.status)
        cause = ": ".join(filter(None, ["Kueue has evicted it, as its pods were not ready in time", problem]))
        advice = "fix what keeps them from starting" + (
            "; Kueue tries it again" if workload.is_active else ", then resume it"
        )
        return Finding(kinds.QUEUE, cause, evidence, advice, command, subject=_NOT_READY[0])
    if not workload.is_active:
        cause = f"it is suspended, and out of Kueue's queue {queue}"
        return Finding(kinds.SUSPENDED, cause, evidence, "resume it", facts.command("resume"), WAITING)
    job, advice = facts.job, "wait for its turn, or ask for less"
    if job.smallest_size < job.size:
        evidence += (f"It can train with fewer pods, but Kueue admits all {job.size} or none",)
    return Finding(kinds.QUEUE, cause, evidence, advice, command, WAITING, queue)


def _awaits_ai_master(facts: Facts) -> Finding | None:
    if not (awaited := DIALECTS[facts.job.api_version].awaited_annotation(facts.job)):
        return None
    return Finding(
        kinds.AI_MASTER,
        "its AIMaster has not let the trainers start",
        (f"The job lacks the annotation {awaited}",),
        "read the AIMaster's log",
        facts.command("logs", "-i", "aimaster-0"),
        WAITING,
    )


def _queued_gang(facts: Facts) -> Finding | None:
    """Explain a PodGroup in Volcano's queue. Without permission to read it, use the operator's event."""
    gang = next((each for each in facts.gangs if each.queue and each.phase in ("", "Pending")), None)
    advice = "wait for room in the queue, or ask for less"
    if gang is None:
        event = latest(facts.job_events, "WaitingForGang", "SuccessfulCreatePod")
        if facts.gangs or event is None or event.reason != "WaitingForGang":
            return None
        return Finding(kinds.GANG, "Volcano has not admitted its gang", (event.message,), advice, (), WAITING)
    return Finding(
        kinds.GANG,
        f"Volcano has not admitted its gang of {count(gang.fewest, 'pod')} to queue {gang.queue}",
        (_gang_status(gang),),
        advice if gang.phase else "ask the administrator whether Volcano runs",
        facts.kubectl("describe", gang.resource, gang.name),
        WAITING,
        gang.queue,
    )


def _gang_status(gang: QueueEntry) -> str:
    said = (each.message for each in reversed(gang.conditions) if each.type == "Unschedulable")
    state = f"is {gang.phase}" if gang.phase else "has not been looked at"
    return ": ".join(filter(None, [f"PodGroup {gang.name} {state}", next(said, "")]))


def _refusal(facts: Facts) -> Finding | None:
    """Explain the API server's refusal of a child, unless a pod has been created since."""
    vital = _PREREQUISITES[:1] if facts.pods else _PREREQUISITES
    event = latest(facts.job_events, *(f"FailedCreate{kind}" for kind in vital))
    made = latest(facts.job_events, "SuccessfulCreatePod")
    if failure := facts.job.status.replica_failure:
        noun, refusal = "Pod", failure.message
    elif event is None or "already exists" in event.message or (made and made.time > event.time):
        return None
    else:
        noun = event.reason.removeprefix("FailedCreate")
        refusal = re.sub(r'^\w+ "[^"]*" is forbidden: | \(HTTP \d+\).*', "", event.message)
    if quota := re.match(r"(exceeded|failed) quota: ([\w.-]+)[,:] (.*)", refusal):
        if quota[1] == "exceeded":
            names = re.findall(r"([\w./-]+)=", quota[3].partition(", used")[0])
            return _over_quota(facts, quota[2], short_list(names), quota[3])
        cause = f"quota {quota[2]} takes only pods that say what they need"
        advice = "start it again with --cpu and --memory"
        command = facts.kubectl("describe", "resourcequota", quota[2])
        return Finding(kinds.QUOTA, cause, (quota[3],), advice, command, subject=quota[2])
    if account := re.search(r'serviceaccount "([^"]+)" not found', refusal):
        cause = f"there is no service account {account[1]}"
        advice = "correct --service-account, or create it"
        command = facts.kubectl("create", "serviceaccount", account[1])
        return Finding(kinds.REFUSED, cause, (), advice, command, subject=account[1])
    advice = "fix what is refused, or ask the administrator; the operator keeps trying"
    cause = f"the cluster refuses its {'pods' if noun == 'Pod' else noun}: {refusal}"
    return Finding(kinds.REFUSED, cause, (), advice, facts.command("get", "--events"), subject=noun)


def _exhausted_quota(facts: Facts, role: Role) -> Finding | None:
    """Find an exhausted ResourceQuota by arithmetic, since events expire and not everyone may read them."""
    requests = pod_resources(role.pod_spec)
    needs = {
        **requests,
        **{f"requests.{name}": amount for name, amount in requests.items()},
        **{f"limits.{name}": amount for name, amount in pod_resources(role.pod_spec, "limits").items()},
        **dict.fromkeys(("pods", "count/pods"), parse_quantity(1)),
    }
    for quota in facts.quotas:
        for name, limit in quota.hard.items():
            used = quota.used.get(name, "0")
            if needs.get(name) and parse_quantity(used) + needs[name] > parse_quantity(limit):
                figures = f"requested: {name}={format_quantity(needs[name])}, used: {name}={used}"
                return _over_quota(facts, quota.name, name, f"{figures}, limited: {name}={limit}")
    return None


def _over_quota(facts: Facts, quota: str, resources: str, figures: str) -> Finding:
    return Finding(
        kinds.QUOTA,
        f"quota {quota} of namespace {facts.job.namespace} has too little left of {resources}",
        (f"For the next pod, {figures}",),
        "end other jobs, ask for less, or have the quota raised; the operator keeps trying",
        facts.kubectl("describe", "resourcequota", quota),
        subject=quota,
    )
