"""The rules alone, for what the test cluster cannot produce: other schedulers' words, GPUs, old torches."""

import random
from datetime import datetime, timedelta, timezone

import msgspec
import pytest
from msgspec.structs import replace

from tests.explain.asking import SUPERVISED, text_of
from tests.support import CHECKOUT
from tests.support.manifests import job, role
from torchrelay.client.kubernetes import diagnostics
from torchrelay.dialects import registry
from torchrelay.dialects.registry import DIALECTS
from torchrelay.explain import diagnosis, pod_selection
from torchrelay.explain.facts import (
    Facts,
    LogTail,
    ObservedEvent,
    ObservedNode,
    ObservedProgress,
    ObservedStack,
    OperatorLease,
    QueueEntry,
    Taint,
)
from torchrelay.explain.why import explain
from torchrelay.install import rbac, settings
from torchrelay.install.manifests import coordinator_host
from torchrelay.model.pod import Pod
from torchrelay.model.safe_text import sanitize
from torchrelay.model.status import JobFailure
from torchrelay.plan import PlannerConfig
from torchrelay.plan.render import render_pod
from torchrelay.plan.types import CoordinatorAddress
from torchrelay.protocol.log_markers import CONNECTED_LINE, unreachable_line

NOW = datetime(2026, 1, 1, tzinfo=timezone.utc)
EARLIER = (NOW - timedelta(minutes=5)).isoformat()
GPU = "nvidia.com/gpu"
ONE_GPU = {"resources": {"limits": {GPU: 1}}}
TO_A100 = {"pod": {"nodeSelector": {"pool": "a100"}}}
CONTROL_PLANE = "1 node(s) had untolerated taint {node-role.kubernetes.io/control-plane: }"
MISMATCH = "2 node(s) didn't match Pod's node affinity/selector"
ATTEMPT = {
    "number": 1,
    "members": "a,b",
    "ranksPerPod": [4],
    "masterHost": "h",
    "masterPort": 1,
    "startedAt": EARLIER,
}
IN_A_LOADER = ("/lib/python3.11/a.py:1 in f", *["/site-packages/b.py:2 in g"] * 5, "train.py:8 in <module>")


def read(worker=None, state="Created", message="", supervision=None):
    manifest = registry.normalise(job(worker=worker or role(), annotations=supervision and SUPERVISED))
    manifest["metadata"] |= {"namespace": "team", "creationTimestamp": EARLIER}
    status = {"conditions": [{"type": state, "status": "True", "message": message}], "startTime": EARLIER}
    return registry.to_job(
        manifest | {"status": status | ({"supervision": supervision} if supervision else {})}
    )


def pod(number=0, node="n1", **status):
    owner = read()
    replica = owner.chief._replace(name=f"train-worker-{number}", number=number)
    labels = DIALECTS[owner.api_version].pod_labels("train", replica)
    metadata = {"name": replica.name, "labels": labels, "creationTimestamp": EARLIER}
    return msgspec.convert({"metadata": metadata, "spec": {"nodeName": node}, "status": status}, Pod)


def unplaced(message, number=0, reason="Unschedulable"):
    said = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
    return pod(number, node="", conditions=[said])


def container(number=0, phase="Pending", **state):
    return pod(number, phase=phase, containerStatuses=[{"name": "pytorch", "state": state}])


def why(owner, *pods, **facts):
    return explain(
        Facts(job=owner, now=NOW, pods=pods, suspect=next(iter(pod_selection.suspects(pods)), None), **facts)
    )


def node(name, gpus=0, taint="", pool="cpu", cpu="8"):
    taints = (Taint(key=taint, effect="NoSchedule"),) if taint else ()
    return ObservedNode(
        name=name, labels={"pool": pool}, taints=taints, allocatable={GPU: str(gpus), "cpu": cpu}
    )


@pytest.mark.parametrize(
    ("asks", "objections", "kind", "words"),
    [
        (ONE_GPU, f"{CONTROL_PLANE}, 2 Insufficient cpu, 2 Insufficient {GPU}", "TooFewGPUs", "1 GPU free"),
        (TO_A100, f"{CONTROL_PLANE}, {MISMATCH}", "Selector", "no node has the label pool=a100\n"),
        (
            TO_A100,
            f"1 node(s) had untolerated taint {{pool: a100}}, {MISMATCH}",
            "Taint",
            "--toleration pool=a100",
        ),
        (ONE_GPU, f"1 node(s) had untolerated taint {{{GPU}: }}, 2 Insufficient {GPU}", "Taint", GPU),
        ({}, f"{CONTROL_PLANE}, 2 node(s) had untolerated taint {{team: ml}}", "Taint", "taint team=ml,"),
        ({}, "3 node(s) had untolerated taint(s)", "Taint", "--toleration"),
        ({}, f"{CONTROL_PLANE}, 2 node(s) were unschedulable", "Cordoned", "are cordoned"),
        (
            {},
            "3 node(s) had untolerated taint {node.kubernetes.io/unreachable: }",
            "LostNode",
            "are unhealthy",
        ),
        ({}, f"{CONTROL_PLANE}, 2 Too many pods", "Unschedulable", "takes its pods: 2 Too many pods\n"),
        ({}, f"{CONTROL_PLANE}, 2 node(s) had volume node affinity conflict", "Volume", "out of reach"),
        ({}, "pre-filter pod train-worker-0 cannot find enough sibling pods", "Gang", "whole or not at all"),
    ],
)
def test_without_nodes_the_objection_that_counts_is_picked(asks, objections, kind, words):
    message = f"0/3 nodes are available: {objections}. preemption: 0/3 nodes are available: 3 No victims."
    answer = why(read(role(**asks)), unplaced(message))
    assert (answer.kind, words in text_of(answer)) == (kind, True), text_of(answer)


@pytest.mark.parametrize(
    ("asks", "nodes", "kind", "words"),
    [
        (ONE_GPU, [node("cpu"), node("gpu", 8, taint="gpu")], "Taint", "--toleration gpu:NoSchedule"),
        (ONE_GPU, [node("cpu")], "TooFewGPUs", "no node that it may use has any"),
        (ONE_GPU, [node("a", 8), node("b", 8, taint="vip")], "TooFewGPUs", "Taints keep it off b: vip"),
        (TO_A100, [node("a", pool="h100", taint="x")], "Selector", "Nodes have pool=h100"),
        (
            {"resources": {"requests": {"cpu": "16"}}},
            [node("a"), node("boss", cpu="64", taint="node-role.kubernetes.io/control-plane")],
            "TooFewResources",
            "the largest node that it may use has 8 CPUs",
        ),
    ],
)
def test_nodes_overrule_the_schedulers_count(asks, nodes, kind, words):
    message = f"0/3 nodes are available: 1 node(s) had untolerated taint(s), 2 Insufficient {GPU}."
    answer = why(read(role(**asks)), unplaced(message), nodes=tuple(nodes))
    assert (answer.kind, words in text_of(answer)) == (kind, True), text_of(answer)


def test_of_a_gang_the_pod_that_does_not_fit_is_heard():
    fits = unplaced("Pod team/train-worker-0 can possibly be assigned to n1")
    answer = why(
        read(role(replicas=2, **ONE_GPU)),
        fits,
        unplaced(f"0/1 nodes are unavailable: 1 Insufficient {GPU}.", 1),
    )
    assert (answer.kind, answer.pod) == ("TooFewGPUs", "train-worker-1")


@pytest.mark.parametrize(("seconds_later", "is_blamed"), [(-20, False), (60, True)])
def test_the_network_is_not_blamed_for_the_silence_of_an_attempt_that_has_ended(seconds_later, is_blamed):
    ended = NOW - timedelta(minutes=2)
    attempt = ATTEMPT | {"stoppedAt": ended.isoformat(), "endedAt": ended.isoformat()}
    owner = read(role(replicas=2), "Restarting", "", {"attempt": attempt})
    moment = ended + timedelta(seconds=seconds_later)
    event = ObservedEvent(reason="CoordinatorUnreachable", message="", time=moment)
    running = [container(number, "Running", running={}) for number in (0, 1)]
    assert (why(owner, *running, job_events=(event,)).kind == "CoordinatorUnreachable") == is_blamed


def test_a_node_on_its_way_makes_it_a_wait():
    note = ObservedEvent(
        reason="TriggeredScaleUp", message="pod triggered scale-up", time=NOW, is_warning=False
    )
    answer = why(read(role(**ONE_GPU)), unplaced(f"3 Insufficient {GPU}."), pod_events=(note,))
    assert (answer.verdict, answer.kind) == ("waiting", "TooFewGPUs")


@pytest.mark.parametrize(
    ("reason", "message", "kind", "words"),
    [
        ("ErrImagePull", "pull access denied, repository does not exist", "ImagePull", "refuses access"),
        ("ErrImagePull", "dial tcp: lookup registry: no such host", "ImagePull", "cannot reach the registry"),
        ("ErrImagePull", "failed to resolve reference: not found", "ImagePull", "does not have it"),
        ("InvalidImageName", "couldn't parse image name", "ImagePull", "no image's name"),
        (
            "CreateContainerConfigError",
            "couldn't find key a in Secret team/hf",
            "MissingSecret",
            "hf has no key a",
        ),
        ("CreateContainerConfigError", "image will run as root", "ContainerError", "will run as root"),
        ("ContainerCreating", "", "Starting", "is being set up on n1"),
    ],
)
def test_a_waiting_container(reason, message, kind, words):
    answer = why(read(), container(waiting={"reason": reason, "message": message}))
    assert (answer.kind, words in answer.summary) == (kind, True), answer.summary


def test_a_failed_mount_is_over_once_the_pull_begins():
    mount = ObservedEvent(reason="FailedMount", message='configmap "code" not found', time=NOW)
    pull = ObservedEvent(reason="Pulling", message="", time=NOW, is_warning=False)
    kinds = [why(read(), pod(), pod_events=events).kind for events in ((mount,), (mount, pull))]
    assert kinds == ["MissingConfigMap", "Starting"]


def test_without_events_a_slow_pod_has_its_mounts_listed():
    volume = {"name": "keys", "secret": {"secretName": "hf"}}
    answer = why(read(role(pod={"volumes": [volume]})), pod(), unread=("events",))
    assert answer.evidence == ("It mounts Secret hf", "Could not read: events")


@pytest.mark.parametrize(
    ("output", "kind"),
    [
        ("ERROR: Unexpected bus error encountered in worker.\nRuntimeError: worker exited", "SharedMemory"),
        ("RuntimeError: DataLoader worker (pid 9) is killed by signal: Bus error.", "SharedMemory"),
        (
            "RuntimeError: unable to write to file </torch_18_1_0>: No space left on device (28)",
            "SharedMemory",
        ),
        ("NCCL WARN Error while creating shared memory segment /dev/shm/nccl-x (size 9)", "SharedMemory"),
        ("RuntimeError: unable to open shared memory object </torch_1>: Too many open files", "Crash"),
        ("[rank3]: torch.OutOfMemoryError: CUDA out of memory.\nerrors.ChildFailedError:", "GPUOutOfMemory"),
        ("RuntimeError: CUDA out of memory.\ntrying a smaller batch\nKeyError: 'lr'", "Crash"),
    ],
)
def test_last_words(output, kind):
    failed = read(
        state="Failed", message="PyTorchJob train has failed: pod train-worker-0 exited with code 1."
    )
    ended = container(phase="Failed", terminated={"exitCode": 1})
    assert why(failed, ended, log=LogTail(container="pytorch", text=output)).kind == kind


def test_a_workers_error_is_unwrapped():
    error = "RuntimeError: Caught KeyError in DataLoader worker process 0. Original Traceback (most recent"
    cause = {
        "kind": "Exception",
        "message": f"rank 0 raised {error}",
        "error": error,
        "traceback": "KeyError: 7",
    }
    failed = read(
        None, "Failed", f"PyTorchJob train has failed: rank 0 raised {error}.", {"lastCause": cause}
    )
    assert why(failed).summary == "job train has failed: rank 0 raised KeyError: 7, in a worker"


def test_an_oom_shows_through_a_crash_loop():
    last = {
        "name": "pytorch",
        "state": {},
        "lastState": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}},
    }
    looping = container(phase="Running", waiting={"reason": "CrashLoopBackOff"})
    answer = why(read(state="Running"), looping, suspect_manifest={"status": {"containerStatuses": [last]}})
    assert (answer.verdict, answer.kind) == ("restarting", "OutOfMemory")


@pytest.mark.parametrize(
    ("facts", "kind", "words"),
    [
        ({"ranks": (ObservedProgress(0, step=9, quiet_seconds=0.1),)}, "Training", "step 9"),
        (
            {"ranks": (ObservedProgress(0, step=9, phase="eval", quiet_seconds=300),)},
            "Stall",
            "for 5m in phase eval",
        ),
        (
            {"straggler": ObservedStack(5, frames=IN_A_LOADER)},
            "Stall",
            "\n| train.py:8 in <module>\n| /lib/python3.11/a.py",
        ),
        ({"unread": ("stacks",)}, "Stall", "since step 7 for 5m"),
        (
            {"stacks": (ObservedStack(0, frames=("a.py:1",)),) * 4},
            "Stall",
            "Only 4 of its 8 ranks were asked",
        ),
    ],
    ids=["status lags", "a phase", "the script's own line", "no exec", "a sample"],
)
def test_a_stall(facts, kind, words):
    state = {"attempt": ATTEMPT | {"stalledSince": EARLIER}, "step": 7}
    running = [container(number, "Running", running={}) for number in (0, 1)]
    answer = why(read(role(replicas=2), "Running", "", state), *running, **facts)
    assert (answer.kind, words in text_of(answer)) == (kind, True), text_of(answer)


@pytest.mark.parametrize(
    ("ranks", "verdict", "kind"),
    [((ObservedProgress(0, step=3),), "healthy", "Training"), ((), "stuck", "NoOperator")],
)
def test_a_lapsed_lease_is_a_warning_until_the_ranks_need_the_operator(ranks, verdict, kind):
    lease = OperatorLease(namespace="ops", renewed_at=NOW - timedelta(hours=1))
    training = read(role(replicas=2), "Running", "", {"attempt": ATTEMPT})
    answer = why(training, container(phase="Running", running={}), ranks=ranks, lease=lease)
    assert (answer.verdict, answer.kind) == (verdict, kind)
    assert "The operator in ops last renewed its Lease 1h ago" in answer.evidence


def test_the_lease_is_looked_for_where_install_puts_it():
    assert (diagnostics.LEASE, diagnostics.DEFAULT_OPERATOR_NAMESPACE) == (
        rbac.LEASE,
        settings.DEFAULT_NAMESPACE,
    )
    owner = read(supervision={"credential": "c"})
    site = PlannerConfig(coordinator=CoordinatorAddress(coordinator_host("ops"), 7000))
    assert diagnostics.operator_namespace(render_pod(owner, owner.chief, site)) == "ops"


def test_any_text_becomes_one_short_printable_line():
    choose = random.Random(9)
    alphabet = "a m[;1\x1b\x9b\x07\x00\x7f\r\n\t\u202e\u2028\ud800é"
    for _ in range(500):
        line = sanitize("".join(choose.choices(alphabet, k=choose.randrange(80))), 40)
        assert line.isprintable()
        assert len(line) <= 40


def test_the_manual_has_every_kind_and_verdict():
    page = (CHECKOUT / "docs/guides/troubleshooting.md").read_text()
    words = [value for name, value in vars(diagnosis).items() if name.isupper()]
    assert not [word for word in words if f"`{word}`" not in page]


def test_a_success_took_as_long_as_its_history_says():
    """Its wait in a queue included."""
    done = read(state="Succeeded")
    status = replace(done.status, start_time=NOW - timedelta(minutes=1), completion_time=NOW)
    assert why(replace(done, status=status)).summary == "job train has succeeded: it took 5m00s"


@pytest.mark.parametrize(("seconds", "verdict"), [(5, "restarting"), (600, "healthy")])
def test_a_container_that_crashed_is_well_only_once_it_has_lasted(seconds, verdict):
    state = {"running": {"startedAt": (NOW - timedelta(seconds=seconds)).isoformat()}}
    again = {
        "name": "pytorch",
        "state": state,
        "restartCount": 4,
        "lastState": {"terminated": {"exitCode": 3}},
    }
    running = pod(phase="Running", containerStatuses=[again])
    manifest, log = {"status": {"containerStatuses": [again]}}, LogTail(container="pytorch")
    answer = why(read(state="Running"), running, suspect_manifest=manifest, log=log)
    assert (answer.verdict, "code 3" in text_of(answer)) == (verdict, True)


def test_an_earlier_lack_of_memory_is_not_blamed_for_a_later_crash():
    failed = read(state="Failed", message="PyTorchJob train has failed: it reached its backoff limit of 2.")
    oom, error = (ObservedEvent(reason=reason, message="", time=NOW) for reason in ("OOMKilled", "Error"))
    kinds = [why(failed, job_events=events).kind for events in ((oom, error), (error, oom))]
    assert kinds == ["Crash", "OutOfMemory"]


@pytest.mark.parametrize(
    ("failure", "older_message", "kind", "words"),
    [
        (JobFailure("Stopped", "x"), "was stopped: by hand", "Stopped", "start it again"),
        (
            JobFailure("DeadlineExceeded", "x"),
            "has failed: it ran past its deadline of 1 s",
            "Deadline",
            "longer",
        ),
        (
            JobFailure("RetriesUsedUp", "x"),
            "has failed: boom, and its retries are used up",
            "Crash",
            "--retry above",
        ),
        (
            JobFailure("PodFailed", "x", "a", pod_reason="Deleted"),
            "has failed: pod a was deleted",
            "Evicted",
            "drain",
        ),
        (
            JobFailure("PodFailed", "x", "a", pod_reason="Evicted"),
            "has failed: pod a failed (Evicted)",
            "Evicted",
            "again",
        ),
        (
            JobFailure("PodFailed", "x", "a", "pytorch", 137, "OOMKilled"),
            "has failed: pod a exited with code 137 (OOMKilled)",
            "OutOfMemory",
            "--memory",
        ),
    ],
)
def test_a_failure_is_read_from_its_code_or_else_from_an_older_operators_words(
    failure, older_message, kind, words
):
    state = {"lastCause": {"kind": "Exception", "message": "boom"}}
    older = read(None, "Failed", f"PyTorchJob train {older_message}.", state)
    reworded = read(None, "Failed", "Any other words.", state)
    for owner in (older, replace(reworded, status=replace(reworded.status, failure=failure))):
        answer = why(owner)
        assert (answer.kind, words in text_of(answer)) == (kind, True), text_of(answer)


@pytest.mark.parametrize(
    ("facts", "verdict"),
    [
        ({}, "healthy"),
        ({"lease": OperatorLease(namespace="ops", renewed_at=NOW - timedelta(hours=1))}, "stuck"),
        (
            {"log": LogTail(text="torchrelay: cannot connect to the coordinator at h:1, and so on: no")},
            "stuck",
        ),
        ({"log": LogTail(text=unreachable_line("[::1]:1", "[Errno 111] refused"))}, "stuck"),
        ({"log": LogTail(text=f"{unreachable_line('h:1', 'no')}\n{CONNECTED_LINE}\n")}, "healthy"),
    ],
    ids=["usual", "a lapsed Lease", "an older agent is cut off", "cut off", "back"],
)
def test_a_long_pause_is_healthy_only_if_an_operator_says_so(facts, verdict):
    state = {"attempt": ATTEMPT, "history": {"bookedUntil": EARLIER}}
    running = [container(number, "Running", running={}) for number in (0, 1)]
    ranks = (ObservedProgress(0, step=3, quiet_seconds=200),)
    assert (
        why(read(role(replicas=2), "Running", "", state), *running, ranks=ranks, **facts).verdict == verdict
    )


@pytest.mark.parametrize(
    ("seconds", "reasons", "kind"),
    [(1, [], "Starting"), (60, [], "NoOperator"), (60, ["OutdatedCRD"], "Refused")],
)
def test_a_supervised_job_with_no_supervision_in_its_status(seconds, reasons, kind):
    """The tests share their cluster's CRD, so none can put an old one there."""
    owner = read(supervision={"credential": "c"})
    metadata = replace(owner.metadata, creation_timestamp=NOW - timedelta(seconds=seconds))
    owner = replace(owner, metadata=metadata, status=replace(owner.status, supervision=None))
    answer = why(
        owner, job_events=tuple(ObservedEvent(reason=each, message="", time=NOW) for each in reasons)
    )
    assert (answer.kind, "--crds-only" in answer.command) == (kind, kind == "Refused")


@pytest.mark.parametrize(("phase", "advice"), [("", "scheduler runs"), ("Scheduling", "wait for room")])
def test_a_gang_is_told_to_wait_only_if_its_scheduler_has_seen_it(phase, advice):
    gang = QueueEntry(resource="podgroups.scheduling.x-k8s.io", name="train", fewest=1, phase=phase)
    assert advice in why(read(), pod(node=""), gangs=(gang,)).advice
