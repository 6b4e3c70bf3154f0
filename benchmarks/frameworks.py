"""A warm restart against a cold one, and what a crash loses, for each framework. Run it with `make bench`.

Arguments: `hf`, `lightning` or both, and `cluster` to run on two nodes, as root, instead of on this machine.
"""

import sys
import time
from functools import partial

from benchmarks.backends import cluster_backend, local_backend, running, trainer
from benchmarks.steps import show
from tests.support import CHECKOUT, until
from tests.support.supervised import supervised
from tests.train.frameworks.jobs import probed, steps_of
from tests.train.frameworks.models import write_tiny_gpt2

KILLS = 5
SAVE_EVERY = 10
STEP_SECONDS = 0.02
LONG_SECONDS = 12
EXAMPLES = {"hf": "hf_finetune.py", "lightning": "lightning_digits.py"}


def crashes(backend, framework, save_every, until_ready, **options):
    """Return for each kill the seconds to the next step, and the seconds of training that it lost."""
    home = backend.folder / f"run{time.monotonic_ns()}"
    home.mkdir()
    flags = [f"--output={home}/output", "--epochs=100000", f"--save-every={save_every}"]
    if framework == "hf":
        flags += [f"--model={write_tiny_gpt2(home / 'model')}", "--length=16"]
    (backend.folder / "steps").write_text("")
    script = probed(backend, CHECKOUT / "examples" / EXAMPLES[framework], STEP_SECONDS)
    worker = trainer(backend, script, *flags, replicas=2, env=[{"name": "OMP_NUM_THREADS", "value": "1"}])

    def until_steps(attempt, is_ready=bool):
        """Return when the attempt took each step."""

        def look():
            moments = {step: moment for each, _, step, moment in steps_of(backend) if each == attempt}
            return moments and is_ready(moments) and moments

        return until(look, f"attempt {attempt}", 200)

    pauses, losses = [], []
    with running(backend, worker=worker, annotations=supervised(**options), backoffLimit=KILLS):
        for attempt in range(1, KILLS + 1):
            until_steps(attempt, until_ready)
            backend.open_gate("die-now")
            after, before = until_steps(attempt + 1), until_steps(attempt)
            died = float((backend.folder / "died").read_text())
            pauses.append(min(after.values()) - died)
            losses.append(died - before.get(min(after) - 1, min(before.values())))
        cold_reason = backend.job().supervision.attempt.cold_reason
        assert bool(cold_reason) == bool(options), cold_reason
    return pauses, losses


def has_saved_twice(moments):
    return len(moments) > 2 * SAVE_EVERY


def has_trained_long(moments):
    return max(moments.values()) - min(moments.values()) > LONG_SECONDS


def main(words):
    with cluster_backend() if "cluster" in words else local_backend() as backend:
        for framework in [each for each in EXAMPLES if each in words] or EXAMPLES:
            run = partial(crashes, backend, framework)
            print(f"\nFrom kill -9 of a rank to the next step, {EXAMPLES[framework]} on two ranks:")
            warm = show("warm", run(SAVE_EVERY, has_saved_twice)[0])
            show("cold", run(SAVE_EVERY, has_saved_twice, no_warm_start="true")[0], warm)
            print(f"Training lost to a kill after {LONG_SECONDS} s:")
            show("with no periodic saves", run(10**9, has_trained_long)[1])


if __name__ == "__main__":
    main(sys.argv[1:])
