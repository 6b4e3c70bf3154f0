"""The `list` and `get` commands."""

from argparse import ArgumentParser, Namespace
from functools import partial

from torchrelay.cli.arguments import (
    FORMATS,
    add_all_namespaces_flag,
    add_job_choice,
    add_job_name,
    add_output_flag,
    chosen_selector,
    connect,
)
from torchrelay.cli.render import jobs as views
from torchrelay.cli.render.output import PROGRAM, print_data
from torchrelay.cli.render.progress import progress_columns
from torchrelay.client import Client, JobInfo


def add_list_flags(parser: ArgumentParser) -> None:
    add_job_choice(parser)
    add_all_namespaces_flag(parser)
    parser.add_argument(
        "--deleted", action="store_true", help="list the deleted jobs that have left a record"
    )
    parser.add_argument(
        "-o", "--output", choices=FORMATS, help="wide adds the step, the restarts and the command"
    )


def execute_list(arguments: Namespace) -> None:
    is_table = arguments.output in (None, "wide")
    client = connect(arguments)
    lister = client.list_deleted if arguments.deleted else partial(client.list, tensorboards=not is_table)
    jobs = lister(
        *arguments.words, selector=chosen_selector(arguments), all_namespaces=arguments.all_namespaces
    )
    if is_table and arguments.deleted:
        views.print_deleted(jobs, with_namespace=arguments.all_namespaces, is_wide=arguments.output == "wide")
    elif is_table:
        is_wide = arguments.output == "wide" and PROGRAM != "arena"  # Arena's wide table is its default.
        columns = progress_columns([job.progress for job in jobs])
        views.print_jobs(jobs, with_namespace=arguments.all_namespaces, is_wide=is_wide, more_columns=columns)
    else:
        print_data([views.job_data(job, arguments.output) for job in jobs], arguments.output)


def add_get_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    add_output_flag(parser)
    parser.add_argument("-e", "--events", action="store_true", help="add the events of the job and its pods")
    parser.add_argument("-g", "--gpus", action="store_true", help="add each pod's GPUs")


def execute_get(arguments: Namespace) -> None:
    client = connect(arguments)
    job = client.get(arguments.name)
    why = "" if job.seems_well else _problem_summary(client, job)
    if arguments.output != "wide":
        more = {"why": why, "series": job.series, "throughput": job.throughput}
        data = views.job_data(job, arguments.output) | {key: value for key, value in more.items() if value}
        return print_data(data, arguments.output)
    events = client.events(job) if arguments.events else None
    return views.print_job(job, with_gpus=arguments.gpus, events=events, why=why)


def _problem_summary(client: Client, job: JobInfo) -> str:
    from torchrelay.cli.problems import diagnose

    answer = diagnose(client, job).get(job.uid)
    return answer.summary if answer and answer.is_trouble else ""
