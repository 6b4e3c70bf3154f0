"""The handshake on the real cluster: with an AIMaster, with none, and when it goes wrong."""

import json
from pathlib import Path

import pytest
import yaml

from tests.lab import BASE_IMAGE
from tests.support import until
from tests.support.kubedl import COMPLETED, ELASTIC, READY, REQUESTED, completion, kubedl_job
from tests.support.supervised import python_role

HERE = Path(__file__).parent
SESSION_TRAINEE = HERE.parent / "supervised/session_trainee.py"


def changes(cluster):
    """Each with the size that follows, and the pods that it takes away."""
    yield lambda: cluster.evict("train-worker-0"), 2, {"worker-0"}
    yield lambda: cluster.cli("scale", "train", "--workers=3"), 3, set()
    yield lambda: cluster.cli("scale", "train", "--workers=2"), 2, {"worker-1"}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_an_ai_master_completes_an_eviction_a_scale_out_and_a_scale_in(cluster, watched):
    resource = "--resource=pytorchjobs.training.kubedl.io"
    cluster.kubectl("create", "role", "steer", "--verb=get,patch", resource)
    cluster.kubectl(
        "create", "rolebinding", "steer", "--role=steer", f"--serviceaccount={cluster.namespace}:default"
    )
    trainer = python_role(cluster, HERE / "trainee.py", "$(WORLD_SIZE)")
    ai_master = python_role(
        cluster, HERE / "ai_master.py", "train", name="brain", pod={"terminationGracePeriodSeconds": 1}
    )
    ai_master["restartPolicy"] = "Never"
    cluster.apply(
        kubedl_job(master=trainer, worker=trainer, ai_master=ai_master, annotations=ELASTIC, backoffLimit=0)
    )

    def until_started(size, step, *, after):
        until(
            lambda: len(cluster.lines("starts")) >= after + size or cluster.job().finished, "the ranks", 200
        )
        addresses = ["localhost", *["train-master-0"] * (size - 1)]
        expected = [f"{rank} {size} {size} {address} {step}" for rank, address in enumerate(addresses)]
        assert sorted(cluster.lines("starts")[after:]) == expected, cluster.job().message

    until_started(2, 0, after=0)
    for change, size, leavers in changes(cluster):
        before, starts = watched.uids(), len(cluster.lines("starts"))
        change()
        version = watched.until_requested()
        [step] = until(lambda: cluster.lines(f"saved-{version}"), "the save")  # noqa: B023
        # Until the round is complete every pod is there, and the whole group trains on.
        until(lambda: int(cluster.lines("steps")[-1]) > int(step) + 8, "more steps")  # noqa: B023
        assert before.items() <= watched.uids().items()
        cluster.open_gate(f"complete-{version}")
        watched.until_scaled(version)
        until_started(size, step, after=starts)
        assert {name for name, uid in before.items() if watched.uids().get(name) != uid} == leavers
        pods = cluster.objects("pods", "--selector=replica-type!=aimaster").values()
        assert [pod["metadata"]["annotations"]["kubedl.io/world-size"] for pod in pods] == [str(size)] * size

    cluster.open_gate("finish")
    cluster.cli("wait", "train")
    watched.until_events("CheckpointStarted", "CheckpointSucceeded", "ScaleSucceed", "JobSucceeded")


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_with_no_ai_master_a_session_goes_through_the_same_and_loses_no_step(cluster, watched, blocks):
    blocks.fill({"train.py": f"{SESSION_TRAINEE}, {cluster.folder}"}, IMAGE=BASE_IMAGE)
    manifest = yaml.safe_load(blocks.take())
    # The manual leaves the storage to the reader. Both roles share this template.
    storage = python_role(cluster, SESSION_TRAINEE)["template"]["spec"]
    pod = manifest["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]
    pod |= storage | {"containers": [storage["containers"][0] | pod["containers"][0]]}
    manifest["spec"]["backoffLimit"] = 0
    Path("job.yaml").write_text(json.dumps(manifest))
    blocks.step("kubectl apply")

    def until_steps(size):
        done = len(cluster.lines("steps"))
        until(
            lambda: [line.split()[1] for line in cluster.lines("steps")[done:]][-2:] == [str(size)] * 2,
            "steps",
            200,
        )

    until_steps(2)
    master = watched.uids()["master-0"]
    cluster.evict("train-worker-0")
    watched.until_scaled(1)
    until_steps(2)
    for version, size in ((3, 3), (5, 2)):
        blocks.step(f"torchrelay scale train --workers {size}")
        watched.until_scaled(version)
        until_steps(size)
    assert watched.uids()["master-0"] == master
    cluster.open_gate("hurry")
    blocks.step("torchrelay wait")
    assert "Succeeded" in blocks.step("kubectl get")
    assert [int(line.split()[0]) for line in cluster.lines("steps")] == list(range(1500))
    watched.until_events("CheckpointStarted", "CheckpointSucceeded")
    assert ("Warning", "CheckpointFailed") not in cluster.event_reasons()


@pytest.mark.own_operator
def test_no_pod_stays_terminating_whatever_goes_wrong(cluster, watched):
    trainer = cluster.role('echo "$RANK" >>starts; while echo working; do sleep 0.2; done')
    annotations = ELASTIC | READY | {"torchrelay/save-grace": "4s", "torchrelay/no-warm-start": "true"}
    cluster.apply(
        kubedl_job(
            master=trainer, worker=trainer, ai_master=cluster.role("gate finish"), annotations=annotations
        )
    )

    def evict(attempt):
        until(lambda: len(cluster.lines("starts")) == 2 * attempt, f"attempt {attempt}")
        until(lambda: cluster.pods() == dict.fromkeys(("aimaster-0", "master-0", "worker-0"), "Running"))
        # Until the operator has heard that all ranks run, it sees nothing to save.
        until(lambda: cluster.job().supervision.history.activity == "training", "the agents' reports")
        cluster.evict("train-worker-0")

    watched.annotate({COMPLETED: "{not JSON"})
    version = watched.metadata["generation"]  # This request is open too briefly to be sure of seeing it.
    evict(1)
    watched.until_scaled(version, "Failed")
    watched.until_events("CheckpointFailed", "MalformedAnnotation")

    watched.annotate({"torchrelay/save-grace": "10m"})
    evict(2)
    version = watched.until_requested()
    cluster.operator.kill()
    watched.annotate({REQUESTED: "[]"})
    cluster.operator.start()
    assert (watched.until_requested(), watched.terminating()) == (version, {"train-worker-0"})
    watched.annotate(completion(version))
    watched.until_scaled(version)

    evict(3)
    watched.until_requested()
    cluster.operator.kill()
    cluster.cli("delete", "train")
    cluster.operator.start()
    until(lambda: not cluster.objects("pods"), "every pod to go")
