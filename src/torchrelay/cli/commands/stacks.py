from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import add_job_name, add_output_flag, add_type_flag, connect
from torchrelay.cli.output import print_data
from torchrelay.model.text import printable


def add_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    add_type_flag(parser)
    add_output_flag(parser)
    parser.add_argument("-i", "--instance", metavar="POD", help="default: all")


def execute(arguments: Namespace) -> int:
    stacks = connect(arguments).stacks(arguments.name, instance=arguments.instance)
    if arguments.output != "wide":
        print_data(stacks, arguments.output)
    for stack in stacks if arguments.output == "wide" else ():
        where = f"pod {stack.pod} on {stack.node}"
        who = where if stack.rank is None else f"rank {stack.rank} in {where}"
        print(printable(f"{who} {stack.problem}" if stack.problem else f"{who}:"))
        print(*(f"  {printable(line)}\n" for line in stack.text.splitlines()), sep="")
    return 0 if any(stack.rank is not None for stack in stacks) else 1
