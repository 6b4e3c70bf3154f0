"""The commands that change jobs: `apply`, `scale`, `suspend`, `resume`, `delete` and `prune`."""

from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import (
    add_all_namespaces_flag,
    add_job_choice,
    add_job_name,
    chosen_selector,
    connect,
    duration,
    positive_number,
)
from torchrelay.cli.render.output import print_documents, print_error, print_outcome
from torchrelay.dialects.registry import DIALECTS
from torchrelay.model.errors import JobNotFound, NotFound
from torchrelay.model.safe_text import printable
from torchrelay.model.units import short_duration


def add_apply_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-f",
        "--filename",
        metavar="FILE",
        action="append",
        required=True,
        help="YAML or JSON; - is standard input (repeatable)",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the jobs and create nothing")


def execute_apply(arguments: Namespace) -> None:
    applied = connect(arguments).apply(*arguments.filename, dry_run=arguments.dry_run)
    if arguments.dry_run:
        print_documents(each.manifest for each in applied)
        return
    for outcome, manifest in applied:
        print_outcome(manifest, outcome)


def add_scale_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    parser.add_argument(
        "--workers", metavar="N", type=positive_number, required=True, help="pods, a Master included"
    )


def execute_scale(arguments: Namespace) -> None:
    print_outcome(connect(arguments).scale(arguments.name, arguments.workers), "scaled")


add_suspend_flags = add_resume_flags = add_job_name


def execute_suspend(arguments: Namespace) -> None:
    print_outcome(connect(arguments).suspend(arguments.name), "suspended")


def execute_resume(arguments: Namespace) -> None:
    print_outcome(connect(arguments).resume(arguments.name), "resumed")


def add_delete_flags(parser: ArgumentParser) -> None:
    add_job_choice(parser)
    parser.add_argument("--ignore-not-found", action="store_true", help="exit 0 even if a job is missing")


def execute_delete(arguments: Namespace) -> int:
    """Delete the jobs. A missing one makes the exit code 1, and the others are still deleted."""
    selector, client = chosen_selector(arguments, required_by="delete"), connect(arguments)
    if selector is not None:
        job = None
        for job in client.delete_all(selector):
            print_outcome(job.manifest, "deleted")
        if not (job or arguments.ignore_not_found):
            raise NotFound(f"no job in namespace {client.namespace} matches; 'list' shows those there are")
    code = 0
    for name in dict.fromkeys(arguments.words):
        try:
            gone = client.delete(name)
        except JobNotFound as error:
            if not arguments.ignore_not_found:
                print_error(error)
                code = 1
        else:
            # A job that a finalizer holds comes back whole, in place of a Status.
            group = gone["details"]["group"] if "details" in gone else gone["apiVersion"].partition("/")[0]
            kind = next(each.KIND for each in DIALECTS.values() if group == each.GROUP)
            print(f"{kind.lower()}.{group}/{name} deleted")
    return code


def add_prune_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-s",
        "--since",
        metavar="DURATION",
        type=duration,
        required=True,
        help="created at least this long ago",
    )
    add_all_namespaces_flag(parser)
    parser.add_argument(
        "--records", action="store_true", help="also remove deleted jobs' logs and histories, but no output"
    )


def execute_prune(arguments: Namespace) -> None:
    client, everywhere = connect(arguments), arguments.all_namespaces
    for job in client.prune(arguments.since, all_namespaces=everywhere):
        print(
            f"Delete {job.manifest['kind'].lower()} {job.name} with Age {short_duration(job.age)}", flush=True
        )
    for job in client.prune_records(arguments.since, all_namespaces=everywhere) if arguments.records else ():
        stays = f"checkpoints and results in {printable(job.output)} are not touched"
        print(
            f"Remove the record of {job.deleted_as} with Age {short_duration(job.age)}; {stays}", flush=True
        )
