"""A resize, an eviction, a preemption or a suspension costs no step and no retry."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.lab import LabError
from tests.support import until
from tests.support.backends import refusal
from tests.support.manifests import job, on_spare, role
from tests.support.supervised import python_role, supervised

TRAINEE = Path(__file__).with_name("session_trainee.py")
STEPS = 1500
ELASTIC = {"minReplicas": 1, "maxReplicas": 3}


class Resumable:
    def __init__(self, backend, worker, **spec):
        self.backend = backend
        self.attempt = 0
        with self.expect(None, size=2):
            backend.apply(job(worker=worker, annotations=supervised(), backoffLimit=0, **spec))

    def steps(self):
        return [tuple(map(int, line.split())) for line in self.backend.lines("steps")]

    def count_events(self, reason):
        with self.backend.client as client:
            return sum(each.reason == reason for each in client.events(client.get("train")))

    @contextmanager
    def expect(self, cause, *, size):
        """After the block, a new attempt follows for that cause, and training goes on at that size."""
        before = self.count_events(cause) if cause else -1
        yield

        def has_settled():
            found = self.backend.job()
            assert not found.finished, found.message
            attempt = found.supervision and found.supervision.attempt
            is_new = attempt and attempt.number > self.attempt and not (attempt.cause or attempt.ended_at)
            return is_new and attempt.world_size == size and self.count_events(cause) > before and attempt

        self.attempt = until(has_settled, f"{size} pods to train", 200).number
        done = len(self.steps())
        until(lambda: [each[1] for each in self.steps()[done:]][-2:] == [size] * 2, "steps")

    def suspend_and_resume(self):
        with self.expect("Suspended", size=2):
            self.backend.cli("suspend", "train")
            self.backend.until_pods({})
            assert self.backend.job().status == "SUSPENDED"
            self.backend.cli("resume", "train")

    def assert_undisturbed(self):
        self.backend.open_gate("hurry")
        self.backend.cli("wait", "train")
        assert [step for step, _ in self.steps()] == list(range(STEPS))
        calm = self.backend.folder / "calm"
        calm.mkdir()
        (calm / "hurry").touch()
        alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        subprocess.run(
            [sys.executable, TRAINEE, calm], env=os.environ | alone | {"GLOO_SOCKET_IFNAME": "lo"}, check=True
        )
        ours, theirs = (
            json.loads((folder / "weights").read_text()) for folder in (self.backend.folder, calm)
        )
        assert ours == pytest.approx(theirs, abs=1e-5, rel=0)


@pytest.mark.soak
def test_resizes_and_a_suspension_on_this_machine(local):
    training = Resumable(
        local, python_role(local, TRAINEE, str(local.folder), replicas=2), elasticPolicy=ELASTIC
    )
    for size in (3, 1, 2):
        with training.expect("Resized", size=size):
            local.cli("scale", "train", f"--workers={size}")
    training.suspend_and_resume()
    training.assert_undisturbed()


def claim(cluster):
    """A volume that binds to the backend's folder."""
    size = {"accessModes": ["ReadWriteMany"], "storageClassName": cluster.namespace}
    objects = [
        (
            "PersistentVolume",
            cluster.namespace,
            {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(cluster.folder)}},
        ),
        ("PersistentVolumeClaim", "saves", {"resources": {"requests": {"storage": "1Gi"}}}),
    ]
    for kind, name, spec in objects:
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": size | spec}
        cluster.kubectl("create", "-f", "-", input=json.dumps(manifest))
    return {"name": "saves", "persistentVolumeClaim": {"claimName": "saves"}}


def preempt_one(cluster, node):
    """With an important pod that leaves the node room for only one of the job's."""
    cluster.kubectl("create", "priorityclass", cluster.namespace, "--value=1000")
    memory = cluster.lab.request("GET", f"/api/v1/nodes/{node}")["status"]["allocatable"]["memory"]
    needs = {"requests": {"memory": f"{int(memory.removesuffix('Ki')) - 150 * 1024}Ki"}}
    pod = role(None, pod=on_spare(node) | {"priorityClassName": cluster.namespace}, resources=needs)[
        "template"
    ]
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "important"}, **pod}
    cluster.kubectl("create", "-f", "-", input=json.dumps(manifest))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_one_training_through_every_planned_stop_on_the_cluster(cluster):
    with cluster.lab.spare_node() as node:
        worker = role(
            ["python", str(TRAINEE), "/saves"],
            2,
            pod={"volumes": [claim(cluster)], **on_spare(node, only=False)},
            volumeMounts=[{"name": "saves", "mountPath": "/saves"}],
            resources={"requests": {"memory": "100Mi"}},
        )
        training = Resumable(cluster, worker, elasticPolicy=ELASTIC)
        # Pods that are slow to warm up join one by one, so this may be attempt 2.
        first, kept = training.attempt, cluster.job().chief.pod.metadata.uid
        with training.expect("Resized", size=3):
            cluster.cli("scale", "train", "--workers=3")
        with training.expect("Resized", size=1):
            cluster.kubectl("scale", "pytorchjob/train", "--replicas=1")
        with training.expect("Resized", size=2):
            edit = {"spec": {"pytorchReplicaSpecs": {"Worker": {"replicas": 2}}}}
            cluster.kubectl("patch", "pytorchjob/train", "--type=merge", "--patch", json.dumps(edit))
        assert training.attempt == first + 3, "each takes one round"
        assert cluster.job().chief.pod.metadata.uid == kept

        with training.expect("Evicted", size=2):
            cluster.evict("train-worker-0")
        with training.expect("Preempted", size=2):
            preempt_one(cluster, node)
        with training.expect("Evicted", size=2):
            cluster.kubectl("drain", node, "--force", "--delete-emptydir-data")
        training.suspend_and_resume()
        training.assert_undisturbed()


@pytest.mark.soak
@pytest.mark.own_operator
def test_an_eviction_while_no_operator_runs_still_saves(cluster):
    training = Resumable(cluster, python_role(cluster, TRAINEE, str(cluster.folder), replicas=2))
    cluster.operator.kill()
    cluster.evict("train-worker-1")
    cluster.until_pods({"worker-0": "Running"})
    assert list((cluster.folder / "checkpoints").glob("*/.metadata"))
    with training.expect("Deleted", size=2):
        cluster.operator.start()
    assert [step for step, _ in training.steps()] == list(range(len(training.steps())))


@pytest.mark.slow
def test_a_folder_that_dies_with_its_pod_is_refused(cluster):
    cluster.apply(job(worker=role(["python", str(TRAINEE), "/tmp"]), annotations=supervised()))
    assert "--data" in cluster.cli("wait", "train", code=1).stderr


SAVES_SLOWLY = """
import os, signal, sys, time
from pathlib import Path
def leave(*_):
    Path(f"told-{os.environ['RANK']}").touch()
    while not Path("saved").exists():
        time.sleep(0.05)
    sys.exit(0)
signal.signal(signal.SIGTERM, leave)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    Path(f"trains-{os.environ['RANK']}").touch()
    time.sleep(600)
"""


def evict_a_script_without_session(cluster, **flags):
    (cluster.folder / "train.py").write_text(SAVES_SLOWLY)
    worker = python_role(cluster, "train.py", replicas=2)
    cluster.apply(job(worker=worker, annotations=supervised(**flags), backoffLimit=0))
    until(lambda: len(list(cluster.folder.glob("trains-*"))) == 2)
    cluster.evict("train-worker-1")
    until(lambda: len(list(cluster.folder.glob("told-*"))) == 2, "SIGTERM to reach both ranks")


def test_a_script_without_session_is_waited_for_and_runs_again_though_it_exits_0(cluster):
    evict_a_script_without_session(cluster)
    until(lambda: list(cluster.pods().values()).count("Running") == 2, "the replacement")
    assert (cluster.job().state, len(json.loads(cluster.cli("stacks", "train", "-ojson").stdout))) == (
        "Restarting",
        2,
    )
    cluster.open_gate("saved")
    cluster.cli("wait", "train")
    assert cluster.job().supervision.attempt.number == 2


def test_past_the_save_grace_the_stop_goes_ahead_and_an_event_says_so(cluster):
    evict_a_script_without_session(cluster, save_grace="5s")
    cluster.cli("wait", "train")
    until(lambda: ("Warning", "SaveDeadlinePassed") in cluster.event_reasons())


def test_an_elastic_job_trains_with_the_pods_that_can_start(cluster):
    one_a_node = [{"containerPort": 23456, "hostPort": 23456, "name": "pytorchjob-port"}]
    with cluster.lab.spare_node() as node:
        worker = cluster.role(
            'echo "$WORLD_SIZE" >> sizes; gate never', 3, pod=on_spare(node), ports=one_a_node
        )
        cluster.apply(job(worker=worker, annotations=supervised(), elasticPolicy=ELASTIC))
        assert until(lambda: cluster.lines("sizes")) == ["1"]
        assert cluster.job().status == "RUNNING"


def test_a_size_out_of_range_is_refused(backend):
    backend.apply(job(worker=backend.role("gate never", 2), annotations=supervised(), elasticPolicy=ELASTIC))
    assert "use from 1 to 3" in refusal("scale", "train", "--workers=4")
    if hasattr(backend, "kubectl"):
        with pytest.raises(LabError, match="must be from elasticPolicy"):
            backend.kubectl("scale", "pytorchjob/train", "--replicas=4")
    assert len(backend.job().pod_names) == 2


def test_a_plain_job_is_suspended_scaled_and_resumed(backend):
    trainer = backend.role('echo "$WORLD_SIZE" >> sizes; gate end')
    backend.apply(job(master=trainer, worker=trainer, backoffLimit=0))
    until(lambda: len(backend.lines("sizes")) == 2)
    backend.cli("suspend", "train")
    backend.until_pods({})
    backend.cli("scale", "train", "--workers=3")
    backend.cli("resume", "train")
    until(lambda: backend.lines("sizes") == ["2", "2", "3", "3", "3"])
    assert "keep the old world size" in backend.cli("scale", "train", "--workers=2").stderr
    backend.open_gate("end")
    backend.cli("wait", "train")
    assert "has finished" in refusal("suspend", "train")
