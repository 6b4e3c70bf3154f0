"""How long `list` and `submit` take, beside `kubectl get pytorchjobs`, on a real API server.

Run it with `make bench`. It needs root, as the test cluster does.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import yaml

from tests.lab import Cluster

ARENA = str(Path(sys.executable).with_name("arena"))
ROUNDS = 41
SIZES = (10, 1000)


def seconds(command, env):
    started = time.perf_counter()
    subprocess.run(command, env=env, check=True, capture_output=True)
    return time.perf_counter() - started


def submit(name):
    return [ARENA, "submit", "pytorch", f"--name={name}", "--workers=2", "--image=train:1", "python train.py"]


def fill(cluster, env, size):
    """Jobs like those that `submit` makes, with no operator, so that the machine is otherwise idle."""
    job = yaml.safe_load(subprocess.check_output([*submit("job"), "--dry-run"], env=env))
    existing = len(cluster.kubectl("get", "pytorchjobs", "--output=name").split())
    items = [
        job | {"metadata": job["metadata"] | {"name": f"job{number}"}} for number in range(existing, size)
    ]
    cluster.kubectl(
        "create", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    )


def compare(cluster, env, size):
    """The commands take turns, so that each meets the same noise."""
    commands = {"kubectl get pytorchjobs": ["kubectl", "get", "pytorchjobs"], "arena list": [ARENA, "list"]}
    commands["arena submit"] = submit("timed")
    samples = {label: [] for label in commands}
    for _ in range(ROUNDS):
        for label, command in commands.items():
            samples[label].append(seconds(command, env))
        cluster.kubectl("delete", "pytorchjob", "timed")
    medians = {label: statistics.median(times) for label, times in samples.items()}
    print(f"\n{size} jobs, median of {ROUNDS}:")
    for label, median in medians.items():
        print(f"  {label:<25}{median * 1000:6.0f} ms  {median / medians['kubectl get pytorchjobs']:5.2f} x")


def main():
    with Cluster.start(nodes=0) as cluster, cluster.network():
        # In YAML, as people's kubeconfigs are: it is slower to read than the test cluster's JSON.
        kubeconfig = cluster.folder / "kubeconfig.yaml"
        kubeconfig.write_text(cluster.kubectl("config", "view", "--flatten"))
        env = os.environ | cluster.env | {"KUBECONFIG": str(kubeconfig), "HOME": str(cluster.folder)}
        subprocess.run([ARENA, "install", "--crds-only"], env=env, check=True, capture_output=True)
        for size in SIZES:
            fill(cluster, env, size)
            compare(cluster, env, size)


if __name__ == "__main__":
    main()
