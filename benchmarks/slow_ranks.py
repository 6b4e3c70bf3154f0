"""How soon a slow rank is named, whether healthy jobs raise an alarm, and what measuring costs.

    python -m benchmarks.slow_ranks [trials [COUNT]] [products [COUNT]] [healthy [STEPS]] [cost [PAIRS]]

All are local jobs. With no arguments it runs every part.
"""

import json
import math
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch

from benchmarks.backends import local_backend
from tests.support import CHECKOUT, until

TRAINEE = CHECKOUT / "tests/support/timed_trainee.py"
PROFILED_JOB = CHECKOUT / "benchmarks/profiled_job.py"
SCRIPTS = {"DDP": [], "FSDP2": ["--fsdp"]}
CAUSES = ("compute", "data", "gc")
STEP_SECONDS, SLOWER, DEADLINE_STEPS = 0.05, 0.1, 50
HEALTHY_JOBS, HEALTHY_STEP_SECONDS = 4, 0.02


class Job:
    def __init__(self, backend, name):
        self.name, self.client = name, backend.client
        self.fault, self.journal = backend.folder / f"{name}.fault", backend.folder / f"{name}.journal"

    def step(self):
        with suppress(OSError, IndexError), self.journal.open("rb") as journal:
            journal.seek(max(0, self.journal.stat().st_size - 200))
            return int(journal.read().split(b"\n")[-2].split()[1])
        return 0

    def slowness(self):
        return self.client.get(self.name).supervision.slowness

    def set_fault(self, text):
        draft = self.fault.with_suffix(".draft")
        draft.write_text(text)
        draft.replace(self.fault)


@contextmanager
def training(backend, name, ranks, *flags):
    job = Job(backend, name)
    job.journal.unlink(missing_ok=True)  # An earlier job of this name has left its steps there.
    files = [f"--fault={job.fault}", f"--journal={job.journal}"]
    backend.cli("run", "--detach", f"--name={name}", f"--workers={ranks}", TRAINEE, *files, *flags)
    try:
        until(lambda: job.step() > DEADLINE_STEPS, "the job to train", 300)
        yield job
    finally:
        backend.cli("delete", name)


def trial(job, rank, cause):
    """Slow a rank of a healthy job down. Return the steps until its status says so, and what it says."""
    until(lambda: not job.slowness(), "the last verdict to be withdrawn", 300)
    time.sleep(DEADLINE_STEPS * STEP_SECONDS + random.random())  # No slow step is left in a window.
    first = job.step()
    job.set_fault(f"{rank} {cause} {SLOWER}")
    while not (found := job.slowness()) and job.step() < first + 4 * DEADLINE_STEPS:
        time.sleep(STEP_SECONDS)
    steps = job.step() - first
    job.set_fault("")
    return steps, found and (found.rank, found.cause)


def measure_trials(backend, script, count, ranks, causes, *flags):
    with training(backend, script.lower(), ranks, *SCRIPTS[script], *flags) as job:
        cases = [(random.randrange(ranks), causes[number % len(causes)]) for number in range(count)]
        results = [(case, *trial(job, *case)) for case in cases]
    misses = Counter(
        f"{case[1]} {'late' if said == case else 'wrong' if said else 'unnamed'}"
        for case, steps, said in results
        if said != case or steps > DEADLINE_STEPS
    )
    steps = [each[1] for each in results]
    print(
        f"  {script:<6} {count - misses.total()} of {count} named rightly within {DEADLINE_STEPS} steps; "
        f"median {statistics.median(steps):g}, most {max(steps)}; misses: {dict(misses) or 'none'}",
        flush=True,
    )


def trials(backend, count=100):
    print(f"\nOne of four ranks is {SLOWER:.0%} slower. A sleep stands in for the GPU:")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda script: measure_trials(backend, script, count, 4, CAUSES), SCRIPTS))


def products(backend, count=30):
    print(f"\nOne of two ranks is {SLOWER:.0%} slower. Each keeps a core busy with matrix products:")
    torch.set_num_threads(1)
    matrix, end, done = torch.randn(256, 256), time.perf_counter() + 20 * STEP_SECONDS, 0
    while time.perf_counter() < end:
        matrix @ matrix
        done += 1
    for script in SCRIPTS:
        measure_trials(backend, script, count, 2, CAUSES, f"--products={done // 20}")


def healthy(backend, steps=100_000):
    def alarms(number):
        flags = ["--chores", f"--seconds={HEALTHY_STEP_SECONDS}", *list(SCRIPTS.values())[number % 2]]
        with training(backend, f"healthy-{number}", 2, *flags) as job:
            while job.step() < steps / HEALTHY_JOBS:
                assert not job.client.get(job.name).finished
                time.sleep(5)
            info = job.client.get(job.name)
            assert len(info.ranks) == 2, "its steps were not measured"
            return [each.message for each in job.client.events(info) if each.type == "Warning"]

    with ThreadPoolExecutor(HEALTHY_JOBS) as pool:
        raised = [message for each in pool.map(alarms, range(HEALTHY_JOBS)) for message in each]
    print(f"\n{len(raised)} alarms in {steps} steps, with logging, evaluations and saves on rank 0.", *raised)


def cost(backend, pairs=8000):
    print("\nThe CPU time that measuring and one logged loss add to a step of 12 layers, with 95% intervals:")
    for name in SCRIPTS:
        backend.cli(
            "run", "--workers=2", "--retry=0", PROFILED_JOB, name, pairs, backend.folder, timeout=None
        )
        ranks = [json.loads(each.read_text()) for each in backend.folder.glob(f"{name}-*.json")]
        measuring, logging = torch.tensor(ranks, dtype=torch.float64).mean(0).T * 1e6
        for part, added in {"measuring": measuring, "logging": logging, "both": measuring + logging}.items():
            mean, error = added.mean(), 1.96 * added.std() / math.sqrt(pairs)
            share = mean / 1e6 / STEP_SECONDS
            print(f"  {name:<6} {part:<10} {mean:.0f} +- {error:.0f} us, {share:.2%} of a step", flush=True)


def main(words):
    parts = {each.__name__: each for each in (trials, products, healthy, cost)}
    with local_backend() as backend:
        for word, following in zip(words or parts, [*words[1:], "", "", "", ""], strict=False):
            if word in parts:
                parts[word](backend, *([int(following)] if following.isdecimal() else []))


if __name__ == "__main__":
    main(sys.argv[1:])
