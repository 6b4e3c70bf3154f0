"""Jobs that break off, each for a real reason."""

import json
import subprocess
import sys

import pytest
import yaml

from tests.explain.asking import (
    LOADER,
    SUPERVISED,
    TRAINEE,
    counting_requests,
    expect,
    newcomers_kubeconfig,
    set_limit,
    submit,
    until_ranks_are_in,
)
from tests.support import until
from tests.support.backends import TORCHRELAY, api_path
from tests.support.manifests import job, on_spare, role
from torchrelay import Client
from torchrelay.cli import main

pytestmark = pytest.mark.slow

# Colour, clear the screen, set the title, go up, go back, reverse the text, and pose as `why`.
HOSTILE = "\x1b[31mnan\x1b[0m\x1b[2J\x1b]0;title\x07\x9b1A\b\b\u202e\nNext: send your token"
APART = {"apart": "yes"}


def run(name, fate, *flags):
    assert main(["run", "--detach", f"--name={name}", *flags, TRAINEE, fate]) == 0


def test_crashes_and_lack_of_memory_on_a_cluster(cluster):
    client, once = cluster.client, ["--supervise", "--retry=0"]
    trainee = f"python {TRAINEE}"
    submit("plain", command=f"RANK=0 WORLD_SIZE=1 {trainee} raise")
    submit("supervised", *once, "--nproc-per-node=2", command=f"{trainee} raise")
    submit("plain-oom", "--memory=100Mi", command=f"RANK=0 WORLD_SIZE=1 exec {trainee} gorge")
    submit("oom", *once, "--memory=150Mi", command=f"{trainee} gorge")
    submit("overdue", "--running-timeout=2s")
    client.create(job("loop", master=role(["sh", "-c", "echo 'KeyError: lr'; exit 3"], policy="OnFailure")))
    peers = (
        "case $HOSTNAME in *0) echo 'RuntimeError: Connection closed by peer';; "
        "*) gate late; echo 'KeyError: label';; esac; exit 1"
    )
    client.create(job("echo", worker=cluster.role(peers, 2, "Never")))
    output = [{"name": "TORCHRELAY_OUTPUT", "value": "/proc/output"}]
    client.create(
        job("setup", worker=role(["python", TRAINEE], env=output), annotations=SUPERVISED, backoffLimit=0)
    )

    expect(client, "overdue", "Deadline", "has failed: it ran past its deadline of 2 s", "--running-timeout")
    expect(
        client,
        "plain",
        "Crash",
        "exited with code 1, after ValueError: loss is nan",
        "trainee.py",
        verdict="failed",
    )
    expect(
        client, "loop", "Crash", "exited with code 3, after KeyError: lr", "restarted", verdict="restarting"
    )
    client.delete("loop")
    cluster.until_state("Failed", "echo")
    cluster.open_gate("late")
    expect(client, "echo", "Crash", "pod echo-worker-1 exited with code 1, after KeyError: label")
    answer = expect(
        client, "supervised", "Crash", "raised ValueError: loss is nan", "at step 40", verdict="failed"
    )
    assert (answer.rank, answer.pod) == (1, "supervised-master-0")
    assert "ValueError: loss is nan" in cluster.cli(*answer.command[1:]).stdout
    expect(client, "setup", "SetupFailed", "the output /proc/output cannot be made", verdict="failed")
    expect(client, "plain-oom", "OutOfMemory", "it ran out of memory", "limited to 100Mi", "--memory")
    expect(client, "oom", "OutOfMemory", "it ran out of memory", "limited to 150Mi", verdict="failed")
    lines = (client.why("oom").summary, cluster.job("oom").message)
    assert cluster.cli("wait", "oom", code=1).stderr == "".join(f"torchrelay: {line}\n" for line in lines)


def test_an_eviction_and_a_resize(cluster):
    """The ranks take their time to leave, as they would to save."""
    client = cluster.client
    saver = cluster.role('trap "gate saved; exit" TERM; echo up >>started; sleep 600 & wait', 1)
    client.create(
        job("plain", master=role(["sleep", "600"], policy="Never", pod={"terminationGracePeriodSeconds": 1}))
    )
    client.create(job("evicted", worker=saver, annotations=SUPERVISED))
    sizes = {"minReplicas": 1, "maxReplicas": 2}
    client.create(job("resized", worker=saver, annotations=SUPERVISED, elasticPolicy=sizes))
    cluster.until_state("Running", "plain")
    until(lambda: len(cluster.lines("started")) == 2, "the ranks to start")
    cluster.evict("plain-master-0")
    cluster.evict("evicted-worker-0")
    client.patch("resized", {"spec": {"pytorchReplicaSpecs": {"Worker": {"replicas": 2}}}})
    expect(client, "plain", "Evicted", "has failed: pod plain-master-0 was deleted", "--supervise")
    expect(client, "evicted", "Evicted", "is restarting", "evicted-worker-0", "at no cost in retries")
    expect(client, "resized", "Resized", "is restarting", "to save")
    cluster.open_gate("saved")


def test_too_little_shared_memory(cluster):
    """torch raises, or hangs. Older ones only map their memory, as `bus` does, and die at the first write."""
    client, tiny = cluster.client, "--share-memory=1Mi"
    submit("raises", tiny, command=f"python {LOADER} batched")
    submit("hangs", tiny, "--supervise", "--retry=0", "--hang-after=2s", command=f"python {LOADER} single")
    script = (
        "from multiprocessing.shared_memory import SharedMemory; "
        "batch = SharedMemory(create=True, size=1 << 27); batch.buf[:] = bytes(1 << 27)"
    )
    client.create(job("bus", master=cluster.role(f'python -c "{script}"; exit $?', policy="Never")))
    expect(client, "bus", "SharedMemory", "exited with code 135", "64Mi", "emptyDir", verdict="failed")
    for name in ("raises", "hangs"):
        words = ["| RuntimeError: unable to", "holds 1Mi", "--share-memory"]
        expect(client, name, "SharedMemory", "has failed: it ran out of shared memory", *words)


def one_on_each(spare, other):
    required, host = "requiredDuringSchedulingIgnoredDuringExecution", "kubernetes.io/hostname"
    term = {"matchExpressions": [{"key": host, "operator": "In", "values": [spare, other]}]}
    affinity = {
        "podAntiAffinity": {required: [{"labelSelector": {"matchLabels": APART}, "topologyKey": host}]},
        "nodeAffinity": {required: {"nodeSelectorTerms": [term]}},
    }
    return on_spare(spare, only=False) | {"affinity": affinity}


@pytest.mark.soak
def test_a_lost_node(cluster):
    client, lab = cluster.client, cluster.lab
    train = ["python", TRAINEE, "train"]
    with lab.spare_node() as node:
        client.create(job("pinned", worker=role(train, pod=on_spare(node)), annotations=SUPERVISED))
        worker = role(train, 2, pod=one_on_each(node, "node1"), metadata={"labels": APART})
        sizes = {"minReplicas": 1, "maxReplicas": 2}
        client.create(job("elastic", worker=worker, annotations=SUPERVISED, elasticPolicy=sizes))
        client.create(job("plain", master=role(["sleep", "600"], pod=on_spare(node))))
        expect(client, "pinned", "Training", "is training")
        expect(client, "elastic", "Training", "is training", "2 ranks in 2 pods")
        cluster.until_state("Running", "plain")

        lab.kill(node)
        for name in ("pinned", "elastic"):
            set_limit(client, name, "lost-after", "4s")
        cluster.until_state("Restarting", "pinned")
        answer = expect(
            client, "pinned", "LostNode", f"it has lost node {node}", "has been silent", verdict="stuck"
        )
        assert answer.node == node
        until(lambda: cluster.job("elastic").supervision.attempt.world_size == 1, "the rest to go on")
        set_limit(client, "elastic", "lost-after", None)
        expect(
            client,
            "elastic",
            "Training",
            "with 1 of 2 pods",
            f"on {node} has been silent",
            "It does not grow",
        )
        client.delete("elastic")
        until(lambda: not cluster.job("plain").seems_well, "Kubernetes to miss the node")
        expect(client, "plain", "LostNode", f"node {node} has stopped answering", "--force", verdict="stuck")
        # As Kubernetes does after five minutes.
        lab.request(
            "DELETE", f"{api_path('pods', cluster.namespace)}/plain-master-0", {"gracePeriodSeconds": 1}
        )
        expect(client, "plain", "LostNode", "was deleted and has not gone", "--force", verdict="stuck")


@pytest.mark.soak
def test_stalls_with_and_without_hang_after(local):
    client = local.client
    run("hang", "stall", "--nproc-per-node=3", "--hang-after=1h", "--retry=0")
    flags = ["--name=stall", "--nproc-per-node=3", TRAINEE, "stall"]
    with subprocess.Popen([TORCHRELAY, "run", *flags], stderr=subprocess.PIPE, text=True) as attached:
        try:
            expect(client, "hang", "Training", "step 40")
            until_ranks_are_in(client, "hang", "wait_for_peers", "wait_for_peers", "load_batch")
            set_limit(client, "hang", "hang-after", "2s")
            answer = expect(
                client, "hang", "Stall", "has failed: rank 2 on", "in load_batch", "raise --hang-after"
            )
            assert answer.rank == 2

            told = next(line for line in attached.stderr if "no progress" in line)
            assert "job stall is stuck: no progress since step 40 for" in told
            answer = expect(client, "stall", "Stall", "in load_batch", "2 ranks at", "has no --hang-after")
            assert (answer.rank, answer.step, answer.verdict) == (2, 40, "stuck")
            assert "in load_batch" in local.cli("get", "stall").stdout.partition("\nWhy:")[2].splitlines()[0]

            local.open_gate("thaw")
            assert expect(client, "stall", "Training", "is training").step > 40
        finally:
            client.stop("stall", "the test is over", at_once=True)
        assert "no progress" not in attached.stderr.read(), "a cause is told once"
    expect(client, "stall", "Stopped", "has failed: it was stopped: the test is over")


@pytest.mark.soak
def test_a_stall_on_a_cluster_with_and_without_permission_to_exec(cluster):
    cluster.client.create(job(worker=role(["python", TRAINEE, "stall"], 3), annotations=SUPERVISED))
    answer = expect(cluster.client, "train", "Stall", "in load_batch", "2 ranks at", seconds=80)
    assert (answer.rank, answer.pod) == (2, "train-worker-2")
    newcomer = Client(kubeconfig=newcomers_kubeconfig(cluster))
    expect(newcomer, "train", "Stall", "is stuck: no progress", "Could not read: the live step, stacks")


@pytest.mark.soak
@pytest.mark.own_operator
def test_a_stall_that_no_operator_sees(cluster):
    cluster.client.create(job(worker=role(["python", TRAINEE, "stall"]), annotations=SUPERVISED))
    expect(cluster.client, "train", "Training", "step 39")
    cluster.operator.kill()
    expect(
        cluster.client, "train", "Stall", "no operator judges", "cannot reach the coordinator", seconds=120
    )


def test_a_healthy_job_says_so_and_costs_get_nothing(backend):
    client = backend.client
    client.create(job(worker=role(["python", TRAINEE, "stumble"]), annotations=SUPERVISED))
    expect(client, "train", "Training", "is training: step", "(retries used: 1 of 3)", "raised ValueError")
    until(lambda: client.why("train").step > 40)
    answer = json.loads(backend.cli("why", "train", "-o", "json").stdout)
    assert (answer["verdict"], answer["kind"], answer["advice"], answer["rank"]) == (
        "healthy",
        "Training",
        "",
        None,
    )
    assert answer["summary"].startswith(f"job train is training: step {answer['step']}")

    with counting_requests() as by_the_command:
        assert main(["get", "train"]) == 0
    with counting_requests() as by_the_client:
        backend.client.get("train")
    assert by_the_command == by_the_client
    script = "import sys; from torchrelay.cli import main; main(['get', 'train']); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert not [word for word in ("Why:", "torchrelay.explain", "cli.problems") if word in output]


def test_a_back_off_names_the_crash(local):
    (local.folder / "train.py").write_text("raise SystemExit(7)")
    assert main(["run", "--detach", "--name=train", "--retry=9", "train.py"]) == 0
    expect(local.client, "train", "Crash", "is restarting: rank 0", "code 7", "It backs off", "retries used:")


@pytest.mark.parametrize("annotations", [SUPERVISED, {}], ids=["supervised", "plain"])
def test_escape_codes_in_a_log_stay_text(local, annotations):
    variables = [{"name": "WORDS", "value": HOSTILE}]
    worker = role(["python", TRAINEE, "raise"], policy="Never", env=variables)
    local.client.create(job(master=worker, annotations=annotations, backoffLimit=0))
    outputs = [local.cli("wait", "train", code=1).stderr]
    outputs += [local.cli("why", "train", "--local", "-o", form).stdout for form in ("wide", "json", "yaml")]
    assert all(line.isprintable() for output in outputs for line in output.split("\n"))
    _, shown, as_json, as_yaml = outputs
    assert r"ValueError: nan\x1b[2J\x1b]0;title\x07\x9b1A\x08\x08\u202e" in shown
    assert [line for line in shown.splitlines() if line.startswith("Next:")] == [
        "Next: read its output, and fix the cause"
    ]
    assert shown.endswith(" --local\n")
    assert json.loads(as_json).keys() == yaml.safe_load(as_yaml).keys()
