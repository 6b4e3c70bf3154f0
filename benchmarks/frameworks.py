"""A warm restart against a cold one, for each framework's example. Run it with `make bench`.

Arguments: `hf`, `lightning` or both, and `cluster` to run on two nodes, as root, instead of on this machine.
"""

import sys
import time

from benchmarks.backends import cluster_backend, local_backend, running, trainer
from benchmarks.steps import show
from tests.support import CHECKOUT, until
from tests.support.supervised import supervised
from tests.train.frameworks.jobs import probed, steps_of
from tests.train.frameworks.models import write_tiny_gpt2

KILLS = 5
SAVE_EVERY = 10
STEP_SECONDS = 0.02
EXAMPLES = {"hf": "hf_finetune.py", "lightning": "lightning_digits.py"}


def restart_times(backend, framework, **options):
    """Each restart loads a checkpoint."""
    home = backend.folder / f"run{time.monotonic_ns()}"
    home.mkdir()
    flags = [f"--output={home}/output", "--epochs=100000", f"--save-every={SAVE_EVERY}"]
    if framework == "hf":
        flags += [f"--model={write_tiny_gpt2(home / 'model')}", "--length=16"]
    (backend.folder / "steps").write_text("")
    script = probed(backend, CHECKOUT / "examples" / EXAMPLES[framework], STEP_SECONDS)
    worker = trainer(backend, script, *flags, replicas=2, env=[{"name": "OMP_NUM_THREADS", "value": "1"}])

    def until_steps(attempt, count):
        def look():
            moments = [moment for each, *_, moment in steps_of(backend) if each == attempt]
            return len(moments) >= count and moments

        return until(look, f"attempt {attempt}", 200)

    times = []
    with running(backend, worker=worker, annotations=supervised(**options), backoffLimit=KILLS):
        for attempt in range(1, KILLS + 1):
            until_steps(attempt, 2 * SAVE_EVERY + 1)
            backend.open_gate("die-now")
            times.append(until_steps(attempt + 1, 1)[0] - float((backend.folder / "died").read_text()))
        cold_reason = backend.job().supervision.attempt.cold_reason
        assert bool(cold_reason) == bool(options), cold_reason
    return times


def main(words):
    with cluster_backend() if "cluster" in words else local_backend() as backend:
        for framework in [each for each in EXAMPLES if each in words] or EXAMPLES:
            print(f"\nFrom kill -9 of a rank to the next step, {EXAMPLES[framework]} on two ranks:")
            warm = show("warm", restart_times(backend, framework))
            show("cold", restart_times(backend, framework, no_warm_start="true"), warm)


if __name__ == "__main__":
    main(sys.argv[1:])
