"""Rules for faults that a pod's status shows. They are the only evidence in an unsupervised job."""

from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.causes import symptoms
from torchrelay.explain.diagnosis import Finding
from torchrelay.explain.facts import Facts
from torchrelay.explain.suspects import failed_container
from torchrelay.jobspec.arena import SYNC_CONTAINER
from torchrelay.model.job import MAIN_CONTAINER
from torchrelay.model.pod import FAILED, Pod
from torchrelay.model.text import count, short_list

SUPERVISE = "'submit --supervise' or 'run' would replace the pod and go on"
CRASH_LOOP_SECONDS = 60
"""How long a restarted container must run before it counts as healthy."""
_FORCE_DELETE = "if the node will not be back, force-delete the pod now"
_TERMINATING_SECONDS = 10
_BUS_ERROR_CODE = 135
_SIGNALS = {134: "SIGABRT", _BUS_ERROR_CODE: "SIGBUS", 137: "SIGKILL", 139: "SIGSEGV", 143: "SIGTERM"}


def lost_node(facts: Facts) -> Finding | None:
    pod = facts.suspect
    if pod is None or pod.ended:
        return None
    node = pod.spec.node_name
    is_down = any(each.name == node and not each.is_ready for each in facts.nodes or ())
    if not (is_down or pod.is_cut_off):
        return None
    return Finding(
        kinds.LOST_NODE,
        f"node {node} has stopped answering, and pod {pod.name} is on it",
        (
            "Kubernetes evicts such a pod after five minutes, by default",
            "" if facts.job.supervised else SUPERVISE,
        ),
        _FORCE_DELETE,
        facts.kubectl("delete", "pod", pod.name, "--force"),
        subject=node,
        pod=pod.name,
        node=node,
    )


def stuck_terminating(facts: Facts) -> Finding | None:
    """Explain a deleted pod that does not go. An unsupervised job's new pod needs its name."""
    if facts.job.supervised or not facts.lacking_roles:
        return None
    # That time is when its grace period ends.
    late = (
        each
        for each in facts.leaving
        if facts.seconds_since(each.metadata.deletion_timestamp) > _TERMINATING_SECONDS
    )
    if (pod := next(late, None)) is None:
        return None
    node, finalizers = pod.spec.node_name, pod.metadata.finalizers
    cause = f"pod {pod.name} was deleted and has not gone, so it cannot be replaced"
    finding = Finding(kinds.EVICTED, cause, subject=pod.name, pod=pod.name, node=node)
    if finalizers and (pod.ended or not node):
        advice = "check the controllers that own those finalizers"
        return finding._replace(evidence=(f"Finalizers hold it: {short_list(finalizers)}",), advice=advice)
    return finding._replace(
        kind=kinds.LOST_NODE,
        evidence=(f"Node {node} has not said that it ended", SUPERVISE),
        advice=_FORCE_DELETE,
        command=facts.kubectl("delete", "pod", pod.name, "--force"),
    )


def failing(facts: Facts) -> Finding | None:
    """Explain a failed container in a job that has not finished."""
    finding = facts.suspect and failure(facts, facts.suspect)
    if not (facts.suspect and finding):
        return None
    if facts.is_about_to_fail:
        return finding._replace(verdict=kinds.FAILED)
    restarts = sum(each.restart_count for each in facts.suspect.containers)
    again = f"It has been restarted {count(restarts, 'time')}, with a growing back-off" if restarts else ""
    return finding._replace(verdict=kinds.RESTARTING).with_evidence(again)


def crash_looping(facts: Facts) -> Finding | None:
    """Explain a container that crashed recently, although it is running between two crashes."""
    pod = facts.suspect
    for container in pod.status.container_statuses if pod else ():
        running, ending = container.state.running, facts.last_exit(container.name)
        is_new = running and facts.seconds_since(running.started_at) < CRASH_LOOP_SECONDS
        if pod and running and is_new and ending and ending.exit_code:
            times = count(container.restart_count, "time")
            again = f"It has been restarted {times}, last {facts.ago(running.started_at)} ago"
            finding = _exit(facts, pod, container.name, "").with_evidence(again)
            return finding._replace(verdict=kinds.RESTARTING, pod=pod.name, node=pod.spec.node_name)
    return None


def failure(facts: Facts, pod: Pod, description: str = "") -> Finding | None:
    """Explain a failed pod. `description` is what the job's status says about it."""
    container = failed_container(pod)
    if pod.phase == FAILED and pod.status.reason not in ("", "DeadlineExceeded"):
        own = f"pod {pod.name} was ended by its node ({pod.status.reason}: {pod.status.message})"
        finding = Finding(kinds.EVICTED, description or own, (SUPERVISE,), "start it again")
    elif container:
        finding = _exit(facts, pod, container.name, description)
    else:
        return None
    return finding._replace(pod=pod.name, node=pod.spec.node_name)


def failed_sync(facts: Facts) -> Finding:
    output = facts.log.text if facts.log.container == SYNC_CONTAINER else ""
    return Finding(
        kinds.CODE_SYNC,
        "its code could not be fetched",
        symptoms.last_lines(output),
        "check --sync-source, and the branch and credentials in the GIT_SYNC_ variables",
        facts.command("logs", "-i", facts.suspect.name, "-c", SYNC_CONTAINER)
        if facts.suspect and output
        else (),
    )


def with_description(finding: Finding, description: str) -> Finding:
    """Return the finding with the symptom appended to its cause."""
    return finding._replace(cause=f"{finding.cause}; {description}")


def _exit(facts: Facts, pod: Pod, container: str, description: str) -> Finding:
    ending, output = facts.last_exit(container), facts.log.text
    signal = _SIGNALS.get(ending.exit_code, "") if ending else ""
    who = f"pod {pod.name}" + ("" if container == MAIN_CONTAINER else f", container {container},")
    own = f"{who} exited with code {ending.exit_code}" if ending else f"{who} keeps failing"
    description = "; ".join(filter(None, [description, "" if pod.name in description else own]))
    if ending and ending.reason == "OOMKilled":
        return with_description(symptoms.out_of_memory(facts, container), description)
    if container == SYNC_CONTAINER:
        return with_description(failed_sync(facts), description)
    if known := symptoms.recognise(facts, signal, output):
        return with_description(known, description)
    if ending and ending.reason in ("StartError", "ContainerCannotRun"):
        return Finding(
            kinds.CONTAINER_ERROR, description, (), "check the command, and that the image has its program"
        )
    error = symptoms.last_error(output)
    is_init = any(each.name == container for each in pod.status.init_container_statuses)
    return Finding(
        kinds.SETUP_FAILED if is_init else kinds.CRASH,
        f"{description}, after {error}" if error else description,
        (*symptoms.last_lines(output), f"That code stands for {signal}" if signal else ""),
        "read its output, and fix the cause",
        facts.command("logs", "-i", pod.name, *(() if container == MAIN_CONTAINER else ("-c", container))),
    )
