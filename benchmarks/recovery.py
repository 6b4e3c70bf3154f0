"""What a crash, a start and the agent cost, each beside its baseline. Run it with `make bench`, as root."""

import json
import sys
import time

import psutil

from benchmarks.backends import clear, cluster_backend, local_backend, running, trainer
from benchmarks.steps import ENDLESS, Steps, show
from tests.lab import BASE_IMAGE
from tests.support.supervised import supervised

KILLS = 10
STARTS = 5
TRAIN_SECONDS = 1
CPU_SECONDS = 20


def restart_times(steps, kills):
    """The two ranks take turns to be killed."""
    times = []
    steps.first(begun_after=0)
    for number in range(kills):
        time.sleep(TRAIN_SECONDS)
        killed_at = steps.kill(rank=(number + 1) % 2)
        times.append(steps.first(begun_after=killed_at).time - killed_at)
    return times


def supervised_restarts(backend, example, *flags):
    steps = Steps(backend.folder, example)
    worker = trainer(
        backend, steps.script, *ENDLESS, *(flag.format(steps.folder) for flag in flags), replicas=2
    )
    with running(backend, worker=worker, annotations=supervised(), backoffLimit=KILLS):
        return restart_times(steps, KILLS)


def torchrun_restarts(backend):
    steps = Steps(backend.folder)
    # Without it, torchrun's ranks meet the stale keys of the attempt before.
    own_store = [{"name": "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "value": "1"}]
    role = trainer(backend, "--max-restarts=99", steps.script, *ENDLESS, program="torchrun", env=own_store)
    with running(backend, worker=role | {"replicas": 2}, elasticPolicy={}, nprocPerNode="1"):
        return restart_times(steps, KILLS)


def first_plain_restart(backend):
    steps = Steps(backend.folder)
    role = trainer(backend, steps.script, *ENDLESS) | {"restartPolicy": "OnFailure"}
    with running(backend, master=role, worker=role):
        return restart_times(steps, 1)[0]


def compare_restarts(backend, title):
    print(f"\nFrom kill -9 of a rank to the next step, {title}:")
    times = supervised_restarts(backend, "digits.py")
    ours = show("supervised", times)
    show("  its first five restarts", times[:5], ours)
    show("  its last five", times[5:], ours)
    with_session = supervised_restarts(backend, "resumable.py", "--checkpoints={}/saved", "--save-every=0.5s")
    show("supervised, loading a Session's checkpoint", with_session, ours)
    show("torchrun --max-restarts", torchrun_restarts(backend), ours)
    show("a plain OnFailure job's first restart", [first_plain_restart(backend) for _ in range(STARTS)], ours)


def start_of_run(backend):
    steps, began = Steps(backend.folder), time.time()
    flags = [
        "--detach",
        "--name=train",
        "--workers=2",
        f"--image={BASE_IMAGE}",
        f"--data-dir={backend.folder}",
    ]
    backend.cli("run", *flags, steps.script.name, *ENDLESS, cwd=steps.code)
    return steps.first(begun_after=0).time - began


def start_of_bare_pods(backend):
    """With no service and no DNS: rank 1 reads rank 0's address from a file."""
    steps, pods = Steps(backend.folder), []
    for rank in range(2):
        tell = "echo $IP > draft; mv draft address; " if rank == 0 else ""
        script = f"cd {steps.folder}; {tell}until test -e address; do sleep 0.01; done; "
        variables = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": 23456}
        env = [{"name": name, "value": str(value)} for name, value in variables.items()]
        env.append({"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})
        words = [
            "-c",
            script + 'MASTER_ADDR=`cat address` exec python "$@"',
            "sh",
            str(steps.script),
            *ENDLESS,
        ]
        pod = trainer(backend, *words, program="sh", env=env)["template"]
        pod["metadata"] = pod["metadata"] | {"name": f"bare{rank}"}
        pods.append({"apiVersion": "v1", "kind": "Pod", **pod})
    began = time.time()
    backend.kubectl(
        "create", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})
    )
    return steps.first(begun_after=0).time - began


def compare_starts(backend):
    samples = {start_of_bare_pods: [], start_of_run: []}
    for _ in range(STARTS):
        for start, times in samples.items():
            times.append(start(backend))
            clear(backend)
    print("\nFrom submission to the first step, on the cluster:")
    bare = show("kubectl create of bare pods", samples[start_of_bare_pods])
    show("torchrelay run", samples[start_of_run], bare)


def compare_cpu(backend):
    steps = Steps(backend.folder)
    with running(
        backend, worker=trainer(backend, steps.script, *ENDLESS, replicas=2), annotations=supervised()
    ):
        steps.first(begun_after=0)
        everyone = {psutil.Process(pid) for pid in backend.lab.pids_of(backend.job().chief.pod.metadata.uid)}
        rank = steps.process_of(0)

        def used():
            return [sum(sum(each.cpu_times()[:2]) for each in group) for group in (everyone - {rank}, [rank])]

        lines, before = backend.cli("logs", "train").stdout.count("\n"), used()
        time.sleep(CPU_SECONDS)
        of_agent, of_rank = (
            (after - start) / CPU_SECONDS for after, start in zip(used(), before, strict=True)
        )
        lines = backend.cli("logs", "train").stdout.count("\n") - lines
    print(f"\nShare of a core, while rank 0 prints {lines / CPU_SECONDS:.0f} lines a second:")
    print(f"  the rank {of_rank:.1%}, all else in its container {of_agent:.2%}")


def main(parts):
    with cluster_backend() as backend:
        if "restart" in parts:
            compare_restarts(backend, "on two nodes")
        if "start" in parts:
            compare_starts(backend)
            compare_cpu(backend)
    if "local" in parts:
        with local_backend() as backend:
            compare_restarts(backend, "on this machine")


if __name__ == "__main__":
    main(sys.argv[1:] or ["restart", "start", "local"])
