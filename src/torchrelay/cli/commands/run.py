import signal
import threading
from argparse import REMAINDER, ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from torchrelay.cli.arguments import assignment, connect, positive_number, whole_number
from torchrelay.cli.commands.wait import report
from torchrelay.cli.output import complain, print_documents, write_bytes
from torchrelay.client import Client
from torchrelay.client.choice import local_is_chosen
from torchrelay.dialects.script import script_manifest
from torchrelay.model.errors import TorchrelayError


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--name", help="default: the script's, with a random ending")
    parser.add_argument("--workers", metavar="N", type=positive_number, default=1, help="pods (default: 1)")
    parser.add_argument(
        "--nproc-per-node",
        metavar="P",
        help="ranks in each pod: a number, cpu, gpu or auto (default: one a GPU)",
    )
    parser.add_argument(
        "--gpus",
        metavar="N",
        type=whole_number,
        default=0,
        help="GPUs for each pod (default: an equal share)",
    )
    parser.add_argument(
        "-e", "--env", metavar="KEY=VALUE", type=assignment, action="append", default=[], help="(repeatable)"
    )
    parser.add_argument("--detach", action="store_true", help="print the job's name and leave it running")
    parser.add_argument("--dry-run", action="store_true", help="print the job and start nothing")
    parser.add_argument(
        "command", metavar="SCRIPT [ARG...]", nargs=REMAINDER, help="all after SCRIPT is its own"
    )


def execute(arguments: Namespace) -> int:
    if arguments.config or arguments.context:
        raise TorchrelayError("'run' trains on this machine only; for a cluster, use 'apply' with a manifest")
    script, *script_arguments = _command(arguments.command)
    document = script_manifest(
        script,
        script_arguments,
        name=arguments.name,
        workers=arguments.workers,
        nproc_per_node=arguments.nproc_per_node,
        gpus=arguments.gpus,
        env=dict(arguments.env),
    )
    with connect(arguments, local=True) as client:
        if arguments.dry_run:
            print_documents([client.prepare(document)])
            return 0
        name = client.create(document, attached=not arguments.detach)["metadata"]["name"]
        if not (arguments.local or local_is_chosen()):
            complain(f"job {name} runs on this machine")
        if arguments.detach:
            print(name)
            return 0
        return _stay_with(client, name, name_pods=arguments.workers > 1)


def _command(words: list[str]) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise TorchrelayError("no script was given; name one, as in 'torchrelay run train.py'")
    if not Path(words[0]).is_file():
        fix = "leave it out" if words[0] in ("python", "python3", "torchrun") else "check the path"
        raise TorchrelayError(f"{words[0]!r} is not a Python script here; {fix}")
    return words


def _stay_with(client: Client, name: str, *, name_pods: bool) -> int:
    """Show the job's output until it ends. Ctrl-C asks its ranks to stop, and a second one kills them."""
    interrupts = 0

    def stop(at_once: bool) -> None:
        complain("killing the ranks" if at_once else "stopping the ranks; press Ctrl-C again to kill them")
        with suppress(TorchrelayError):
            client.stop(name, "it was interrupted with Ctrl-C", at_once=at_once)

    def interrupt(*_: object) -> None:
        nonlocal interrupts
        interrupts += 1
        # Not in the handler itself: the code that it interrupted may hold the store's lock.
        threading.Thread(target=stop, args=(interrupts > 1,)).start()

    signal.signal(signal.SIGINT, interrupt)
    for pod, line in client.follow_all(name):
        write_bytes(f"[{pod.removeprefix(f'{name}-')}] ".encode() + line if name_pods else line)
    code = report(client.wait(name))
    return 128 + signal.SIGINT if interrupts and code else code
