from argparse import ArgumentParser, Namespace

from torchrelay.cli import views
from torchrelay.cli.arguments import add_job_name, add_output_flag, add_type_flag, connect
from torchrelay.cli.output import print_data


def add_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    add_type_flag(parser)
    add_output_flag(parser)
    parser.add_argument("-e", "--events", action="store_true", help="add the events of the job and its pods")
    parser.add_argument("-g", "--gpus", action="store_true", help="add each pod's GPUs")


def execute(arguments: Namespace) -> None:
    client = connect(arguments)
    job = client.get(arguments.name)
    if arguments.output != "wide":
        return print_data(views.job_data(job, arguments.output), arguments.output)
    return views.print_job(
        job, with_gpus=arguments.gpus, events=client.events(job) if arguments.events else None
    )
