from argparse import ArgumentParser, Namespace

from torchrelay.cli.output import PROGRAM


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish", "powershell"])


def execute(arguments: Namespace) -> None:
    from argcomplete.shell_integration import shellcode

    print(shellcode([PROGRAM], shell=arguments.shell))
