"""The `wait` command."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress

from torchrelay.cli.arguments import add_job_choice, chosen_selector, connect, duration, notifier
from torchrelay.cli.live_progress import showing_progress
from torchrelay.cli.problems import ProblemMonitor, diagnose, report_result
from torchrelay.cli.render.output import print_message
from torchrelay.client import JobInfo
from torchrelay.model.errors import TorchrelayError, WaitTimeout

_MOST_EXPLAINED = 5
"""Of the jobs that fail, and of those that are left at a time-out."""


def add_flags(parser: ArgumentParser) -> None:
    add_job_choice(parser)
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

    monitor = ProblemMonitor(client, awaited, notifier(arguments))
    try:
        with monitor.running(), showing_progress(client, lambda: [job.name for job in awaited()]):
            if len(names) == 1:
                return report_result(client.wait(*names, timeout=arguments.timeout), client)
            codes: dict[str, int] = {}
            for job in client.wait_all(*arguments.words, selector=selector, timeout=arguments.timeout):
                codes[job.name] = report_result(
                    job, client if sum(codes.values()) < _MOST_EXPLAINED else None
                )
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
