from argparse import ArgumentParser, Namespace

from msgspec.structs import replace

from torchrelay.cli import views
from torchrelay.cli.arguments import (
    add_all_namespaces_flag,
    add_job_name,
    add_output_flag,
    add_type_flag,
    connect,
)
from torchrelay.cli.output import keep_showing, print_data, print_section
from torchrelay.cli.views import NONE
from torchrelay.client import JobInfo
from torchrelay.client.instances import find_instance
from torchrelay.model.errors import TorchrelayError


def add_flags(parser: ArgumentParser) -> None:
    add_job_name(parser, nargs="?")
    add_all_namespaces_flag(parser)
    add_type_flag(parser)
    add_output_flag(parser)
    parser.add_argument("-i", "--instance", metavar="POD", help="only this pod of the job")
    parser.add_argument("-r", "--refresh", action="store_true", help="show the job again every 2 s")


def execute(arguments: Namespace) -> None:
    if not arguments.name and (arguments.refresh or arguments.instance):
        raise TorchrelayError("--refresh and --instance are for one job; give its name")
    client = connect(arguments)

    def show() -> None:
        jobs = (
            [client.get(arguments.name)]
            if arguments.name
            else client.list(all_namespaces=arguments.all_namespaces, tensorboards=arguments.output != "wide")
        )
        jobs.sort(key=lambda job: job.requested_gpus, reverse=True)
        if arguments.instance and arguments.output != "wide":
            jobs = [replace(jobs[0], instances=(find_instance(jobs[0], arguments.instance),))]
        if arguments.output != "wide":
            print_data([views.job_data(job, arguments.output) for job in jobs], arguments.output)
        elif arguments.name:
            _print_one(jobs[0], arguments.instance)
        else:
            views.print_jobs(jobs, with_namespace=arguments.all_namespaces, time_title="AGE")
            running = [job for job in jobs if job.status == "RUNNING"]
            print(f"\nTotal Allocated/Requested GPUs of Training Jobs: {_share(running)}")

    keep_showing(show, refresh=arguments.refresh)


def _print_one(job: JobInfo, instance: str | None) -> None:
    instances = [find_instance(job, instance)] if instance else job.instances
    views.print_heading(job)
    print_section(
        "Instances",
        [
            "NAME",
            "STATUS",
            "GPU(Request)",
            "NODE",
            "GPU(DeviceIndex)",
            "GPU(DutyCycle)",
            "GPU_MEMORY(Used/Total)",
        ],
        ([each.name, each.status, each.gpus, each.node_ip or NONE, NONE, NONE, NONE] for each in instances),
    )
    print(f"\nGPUs:\n  Allocated/Requested GPUs of Job: {_share([job])}")


def _share(jobs: list[JobInfo]) -> str:
    return f"{sum(job.allocated_gpus for job in jobs)}/{sum(job.requested_gpus for job in jobs)}"
