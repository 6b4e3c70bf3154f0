"""The `wait` command."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress

from torchrelay.cli.arguments import add_job_choice, add_type_flag, chosen_selector, connect, duration
from torchrelay.cli.problems import ProblemMonitor, diagnose
from torchrelay.cli.render.output import print_message
from torchrelay.client import Client, JobInfo
from torchrelay.explain.diagnosis import Diagnosis
from torchrelay.model.errors import TorchrelayError, WaitTimeout
from torchrelay.model.text import sanitize

_MOST_EXPLAINED = 5
"""Of the jobs that fail, and of those that are left at a time-out."""
_LONGEST_MESSAGE = 2000


def add_flags(parser: ArgumentParser) -> None:
    add_job_choice(parser)
    add_type_flag(parser)
    parser.add_argument("--timeout", metavar="DURATION", type=duration, help="default: no limit")


def execute(arguments: Namespace) -> int:
    selector, client = chosen_selector(arguments, required_by="wait"), connect(arguments)
    names = set(arguments.words)

    def awaited() -> list[JobInfo]:
        if len(names) == 1:
            return [client.get(*names)]
        # Not by name, as one that is deleted would hide the rest.
        jobs = client.list(selector=selector, tensorboards=False)[::-1]
        return [job for job in jobs if not job.finished and (job.name in names or not names)]

    monitor = ProblemMonitor(client, awaited, print_message, lambda _: arguments.loglevel != "error")
    try:
        with monitor.running():
            if len(names) == 1:
                return report(client.wait(*names, timeout=arguments.timeout), client)
            codes: dict[str, int] = {}
            for job in client.wait_all(*arguments.words, selector=selector, timeout=arguments.timeout):
                codes[job.name] = report(job, client if sum(codes.values()) < _MOST_EXPLAINED else None)
    except WaitTimeout:
        with suppress(TorchrelayError):
            left = sorted(awaited(), key=lambda each: each.seems_well)
            for answer in diagnose(client, *left[:_MOST_EXPLAINED]).values():
                print_message(answer.summary)
        raise
    failed = sorted(name for name, code in codes.items() if code)
    print_message(
        f"{len(codes) - len(failed)} of {len(codes)} jobs succeeded"
        + (f"; failed: {', '.join(failed)}" if failed else "")
    )
    return 1 if failed else 0


def report(job: JobInfo, client: Client | None = None) -> int:
    """Print how the job ended, and return the exit code. Scripts rely on the last line.

    With `client`, a failure is diagnosed too, unless the job was deleted before it finished.
    """
    if client and job.finished_at and not job.succeeded:
        answer = diagnose(client, job).get(job.uid)
        if answer and _adds_information(answer, job.message):
            print_message(answer.summary)
    print_message(job.message or f"PyTorchJob {job.name}: {job.state}")
    return 0 if job.succeeded else 1


def _adds_information(answer: Diagnosis, message: str) -> bool:
    cause = answer.summary.partition(": ")[2].removeprefix("it ").removesuffix("...")
    return cause not in sanitize(message, _LONGEST_MESSAGE)
