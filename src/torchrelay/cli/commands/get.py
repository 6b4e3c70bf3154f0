from argparse import ArgumentParser, Namespace

from torchrelay.cli import views
from torchrelay.cli.arguments import add_job_name, add_output_flag, add_type_flag, connect
from torchrelay.cli.output import print_data
from torchrelay.client import Client, JobInfo


def add_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    add_type_flag(parser)
    add_output_flag(parser)
    parser.add_argument("-e", "--events", action="store_true", help="add the events of the job and its pods")
    parser.add_argument("-g", "--gpus", action="store_true", help="add each pod's GPUs")


def execute(arguments: Namespace) -> None:
    client = connect(arguments)
    job = client.get(arguments.name)
    why = "" if job.seems_well else _trouble(client, job)
    if arguments.output != "wide":
        data = views.job_data(job, arguments.output) | ({"why": why} if why else {})
        return print_data(data, arguments.output)
    events = client.events(job) if arguments.events else None
    return views.print_job(job, with_gpus=arguments.gpus, events=events, why=why)


def _trouble(client: Client, job: JobInfo) -> str:
    from torchrelay.cli.troubles import diagnose

    answer = diagnose(client, job).get(job.uid)
    return answer.summary if answer and answer.is_trouble else ""
