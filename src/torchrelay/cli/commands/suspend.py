from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import add_job_name, add_type_flag, connect


def add_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    add_type_flag(parser)


def execute(arguments: Namespace) -> None:
    connect(arguments).suspend(arguments.name)
    print(f"pytorchjob.kubeflow.org/{arguments.name} suspended")
