"""The `submit pytorchjob` command, which takes Arena's flags."""

import signal
import sys
from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import connect
from torchrelay.cli.commands.job_flags import FLAGS, REFUSED, add_job_flags, build_job, check_refused
from torchrelay.cli.render.output import PROGRAM, print_documents, print_message, print_outcome
from torchrelay.client.kubernetes import file_secrets
from torchrelay.jobspec.builder import BuiltJob, PyTorchJobBuilder


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s --name NAME --image IMAGE [flags] COMMAND..."
    parser.add_argument("words", metavar="COMMAND", nargs="*", help="joined by spaces, and run by the shell")
    parser.add_argument("--dry-run", action="store_true", help="print the objects and create nothing")
    add_job_flags(parser, FLAGS, REFUSED, {})


def execute(arguments: Namespace) -> None:
    check_refused(arguments, REFUSED)
    job = build(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what is half-made is removed.
    manifest = connect(arguments).submit(job, dry_run=arguments.dry_run)
    files = file_secrets.render(manifest, job.files)
    if arguments.dry_run:
        print_documents([manifest, *files])
        return
    for each in (manifest, *files):
        print_outcome(each, "created")
    if arguments.loglevel not in ("warn", "error"):
        sys.stdout.flush()
        _print_next_step(job.name, manifest["metadata"]["namespace"], arguments)


def _print_next_step(name: str, namespace: str, arguments: Namespace) -> None:
    """Say how to check on the job. Under `arena`, in the words of Arena's own log."""
    where = f"-n {namespace}" + (" --local" if arguments.local else "")
    if PROGRAM == "arena":
        hint = f"arena get {name} --type pytorchjob {where}"
        print(f"INFO[0000] The Job {name} has been submitted successfully", file=sys.stderr)
        print(f"INFO[0000] You can run `{hint}` to check the job status", file=sys.stderr)
    else:
        print_message(f"job {name} is submitted; check on it with '{PROGRAM} get {name} {where}'")


def build(arguments: Namespace) -> BuiltJob:
    return build_job(PyTorchJobBuilder().command(arguments.words), arguments, FLAGS)
