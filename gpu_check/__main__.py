"""Run the checks, and print a row for each. Exits with 1 if one fails, and with 2 if none can run."""

import argparse
import math
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from gpu_check import machine
from gpu_check.checks import CHECKS, Check
from gpu_check.jobs import Failed, Job

_TOTAL_SECONDS = 540
"""With the last job's clean-up, that is under ten minutes."""
_CHECK_SECONDS = 180
_ROW = "{:<15}{:<9}{:>6}  {}"


def main() -> int:
    names = [check.name for check in CHECKS]
    parser = argparse.ArgumentParser(prog="python -m gpu_check", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run the same checks on the CPU, with gloo")
    parser.add_argument("--only", action="append", choices=names, help="run this check (repeatable)")
    options = parser.parse_args()
    # CPUs may be shared with other tests, so there each check has only its own limit.
    deadline = math.inf if options.cpu else time.monotonic() + _TOTAL_SECONDS
    chosen = [check for check in CHECKS if check.name in (options.only or names)]

    with tempfile.TemporaryDirectory(prefix="gpu-check-") as directory:
        try:
            machine.require_torch()
            hardware = "the CPU, which proves nothing about a GPU" if options.cpu else machine.describe_gpu()
            environment = machine.job_environment(Path(directory), "cpu" if options.cpu else "cuda")
        except machine.Unusable as reason:
            print(f"gpu-check: {reason}.", file=sys.stderr)
            return 2
        print(f"Checking on {hardware}.\n")
        print(_ROW.format("CHECK", "RESULT", "TOOK", "SEEN"), flush=True)
        passed = 0
        for check in chosen:
            began = time.monotonic()
            job = Job(
                check.name, Path(directory, check.name), environment, min(began + _CHECK_SECONDS, deadline)
            )
            result, seen = _run(check, job)
            passed += result == "ok"
            summary, _, details = seen.partition("\n")
            print(_ROW.format(check.name, result, f"{time.monotonic() - began:.0f} s", summary), flush=True)
            if details:
                print(f"\n{check.name}:\n{textwrap.indent(details, '  | ')}\n", file=sys.stderr, flush=True)
    print(f"\n{passed} of {len(chosen)} checks passed.")
    return 0 if passed == len(chosen) else 1


def _run(check: Check, job: Job) -> tuple[str, str]:
    """Return the result and what was seen, which for a failure goes on with the end of the job's log."""
    if absent := machine.missing(*check.packages):
        return "NOT RUN", f"{sys.executable} lacks {' and '.join(absent)}"
    if time.monotonic() >= job.deadline:
        return "NOT RUN", f"earlier checks used up the time; run it with --only {check.name}"
    job.directory.mkdir()
    with job.deleted_afterwards():
        try:
            return "ok", check.run(job)
        except Exception as error:  # An unforeseen outcome must not cost the other checks their run.
            return "FAILED", f"{error if isinstance(error, Failed) else repr(error)}\n{job.log_tail()}"


if __name__ == "__main__":
    sys.exit(main())
