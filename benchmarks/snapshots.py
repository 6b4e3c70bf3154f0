"""What snapshots in memory cost the reference job, and what they save it when it crashes."""

import itertools
import os
import signal
import statistics
import sys
import time

from benchmarks.backends import local_backend
from tests.support.snapshots import ReferenceTraining

SECONDS, KILL_EVERY, WARM_UP_STEPS = 100, 20, 10


def measure(backend, name, flags, kills):
    """Return the useful steps a second, and the steps that each kill lost."""
    training = ReferenceTraining(backend, *flags, name=name)
    try:
        training.until_steps(1, WARM_UP_STEPS)
        began, first = time.time(), training.steps()[-1]
        for number, victim in zip(range(kills), itertools.cycle([1, 0])):
            time.sleep(max(0, began + (number + 0.5) * KILL_EVERY - time.time()))
            os.kill(
                int(dict(each[:2] for each in training.notes("ranks", number + 1))[victim]), signal.SIGKILL
            )
        time.sleep(max(0, began + SECONDS - time.time()))
        _, last, at = training.notes("steps")[-1]
        return (int(last) - first) / (float(at) - began), [
            training.lost_by(each + 1) for each in range(kills)
        ]
    finally:
        backend.client.stop(name, "it has been measured", at_once=True)
        backend.cli("delete", name)


def main(flags):
    kills = SECONDS // KILL_EVERY
    runs = {
        "undisturbed, no snapshots": (["--budget=0"], 0),
        "undisturbed": ([], 0),
        f"a kill every {KILL_EVERY} s, no snapshots": (["--budget=0"], kills),
        f"a kill every {KILL_EVERY} s": ([], kills),
    }
    print(f"The reference job's useful steps, for {SECONDS} s:")
    baseline = None
    with local_backend() as backend:
        for number, (label, (own, count)) in enumerate(runs.items()):
            rate, lost = measure(backend, f"run{number}", [*own, *flags], count)
            baseline = baseline or rate
            loss = f"  a kill loses {statistics.mean(lost):.1f} steps, at most {max(lost)}" if lost else ""
            print(f"  {label:<36}{rate:6.2f} a second  {rate / baseline:5.0%}{loss}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
