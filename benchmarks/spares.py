"""What the loss of rank 0's node costs a job with a spare. Run it with `make bench`, as root."""

import shutil
import statistics
import sys
import time
from itertools import pairwise

from benchmarks.backends import clear, cluster_backend
from tests.support.manifests import on_spare
from tests.support.snapshots import ReferenceTraining

RUNS, WARM_UP_STEPS = 3, 25
JOBS = {"5 MB of state, steps of 0.2 s": ["--width=256", "--wait=0.2"], "the reference job": []}


def power_off(backend, node):
    backend.lab.kill(node)


def drain(backend, _):
    backend.evict("train-master-0")


def measure(backend, flags, fault, spares):
    """Return the seconds until the next step, or those that a drain costs, and the steps lost."""
    with backend.lab.spare_node() as node:
        training = ReferenceTraining(backend, *flags, spares=spares, first_pod=on_spare(node, only=False))
        try:
            training.until_steps(1, WARM_UP_STEPS)
            if fault is drain:
                backend.kubectl("cordon", node)
            began = time.time()
            fault(backend, node)
            training.until_steps(2, 1)
            times = [float(moment) for rank, _, moment in training.notes("steps", 1) if rank == 1]
            first, calm = float(training.notes("steps", 2)[0][2]), [each for each in times if each < began]
            usual = statistics.median(later - earlier for earlier, later in pairwise(calm))
            pause = first - calm[-1] - (len(times) - len(calm) + 1) * usual
            return pause if fault is drain else first - began, training.lost_by(1)
        finally:
            backend.kubectl("delete", "pytorchjobs", "--all")  # Before its node goes.


def main(names):
    cases = {
        "power off, one spare, until the next step": (power_off, 1),
        "power off, no spare, until the next step": (power_off, 0),
        "drain, one spare, beyond the steps' own time": (drain, 1),
    }
    with cluster_backend() as backend:
        for name in names or JOBS:
            print(f"\nRank 0's node, {name}:")
            for label, (fault, spares) in cases.items():
                results = []
                for _ in range(RUNS):
                    results.append(measure(backend, JOBS[name], fault, spares))
                    clear(backend)
                    shutil.rmtree(backend.folder / "train")
                seconds, lost = zip(*results, strict=True)
                spread = f"({min(seconds):.2f} to {max(seconds):.2f})"
                print(
                    f"  {label:<46}{statistics.median(seconds):6.2f} s {spread}  steps lost {lost}",
                    flush=True,
                )


if __name__ == "__main__":
    main(sys.argv[1:])
