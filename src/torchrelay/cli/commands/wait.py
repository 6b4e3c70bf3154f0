from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import add_job_name, add_type_flag, connect, duration
from torchrelay.cli.output import complain
from torchrelay.client import JobInfo


def add_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    add_type_flag(parser)
    parser.add_argument("--timeout", metavar="DURATION", type=duration, help="default: no limit")


def execute(arguments: Namespace) -> int:
    return report(connect(arguments).wait(arguments.name, timeout=arguments.timeout))


def report(job: JobInfo) -> int:
    complain(job.message or f"PyTorchJob {job.name}: {job.state}")
    return 0 if job.succeeded else 1
