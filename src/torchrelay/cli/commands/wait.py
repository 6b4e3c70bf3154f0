from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import connect, duration
from torchrelay.cli.output import complain
from torchrelay.client import JobInfo

SUMMARY = "wait for a job: exit 0 if it succeeds, 1 if it fails, 124 if time runs out"
EXAMPLE = "wait digits --timeout 10m"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--timeout", metavar="DURATION", type=duration, help="default: no limit")


def execute(arguments: Namespace) -> int:
    return report(connect(arguments).wait(arguments.name, timeout=arguments.timeout))


def report(job: JobInfo) -> int:
    complain(job.message or f"PyTorchJob {job.name}: {job.state}")
    return 0 if job.succeeded else 1
