"""The `run` command: start a script's job, and print its output, restarts and problems until it ends."""

import shlex
import signal
import threading
from argparse import REMAINDER, SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from torchrelay.cli.arguments import backend_flags, connect, notifier, positive_number
from torchrelay.cli.commands import job_flags
from torchrelay.cli.commands.job_flags import Flag, add_job_flags, build_job, check_refused
from torchrelay.cli.config import project_defaults
from torchrelay.cli.live_progress import showing_progress
from torchrelay.cli.parser import LOG_LEVELS
from torchrelay.cli.problems import ProblemMonitor, report_result
from torchrelay.cli.render.output import PROGRAM, print_documents, print_message, write_bytes
from torchrelay.client import Client, running
from torchrelay.client.kubernetes import file_secrets
from torchrelay.client.run_command import builder_for
from torchrelay.client.shipping import ProjectFiles
from torchrelay.dialects import registry
from torchrelay.explain import diagnosis
from torchrelay.explain.diagnosis import Diagnosis
from torchrelay.jobspec import volumes
from torchrelay.jobspec.builder import WORKING_DIR, BuiltJob
from torchrelay.jobspec.options import DATA, SUBMIT_ONLY
from torchrelay.model.errors import JobExists, NotFound, TorchrelayError
from torchrelay.model.meta import Manifest
from torchrelay.model.safe_text import printable
from torchrelay.model.status import SUSPENDED
from torchrelay.model.units import readable_size
from torchrelay.model.validation import is_dns_label


def _sizes(text: str) -> tuple[int, int]:
    fewest, colon, most = text.partition(":")
    if not colon:
        return 0, positive_number(text)
    try:
        return positive_number(fewest), positive_number(most)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"{text!r} is not a range of 1 or more pods; write one like 2:4") from None


_WHY_NOT = {
    "--shell": "is for 'submit': 'run' starts the script with no shell; drop it",
    **dict.fromkeys(
        ("--sync-mode", "--sync-source", "--sync-image"),
        "is for 'submit': 'run' ships the working directory; drop it, or use 'submit --supervise'",
    ),
}
_HELP = {
    "--name": "default: the script's name and a random suffix",
    "--workers": "pods (default: 1)",
    "--image": "required on a cluster",
    "--image-pull-policy": "default: Kubernetes' own",
    "--working-dir": f"where the code is unpacked (default: {WORKING_DIR})",
    "--nproc-per-node": "ranks: a number, cpu, gpu or auto (default: one per GPU)",
    "--gpus": "default: 0, and locally an equal share",
    "--retry": "restarts after a crash (default: 3)",
    "--clean-task-policy": "None (default), Running or All",
}
REFUSED = job_flags.REFUSED | {
    name: _WHY_NOT[flag.names[0]]
    for flag in job_flags.FLAGS
    if flag.names[0] in _WHY_NOT
    for name in flag.names
}
FLAGS = [
    flag._replace(metavar="N|MIN:MAX", convert=_sizes) if flag.dest == "workers" else flag
    for flag in job_flags.FLAGS
    if flag.dest not in SUBMIT_ONLY
]


def _namespace(text: str) -> None:
    if not is_dns_label(text):
        raise ArgumentTypeError(f"{text!r} cannot be a namespace; use lower-case letters, digits and '-'")


def _log_level(text: str) -> None:
    if text not in LOG_LEVELS:
        raise ArgumentTypeError(f"{text!r} is unknown; use one of {', '.join(LOG_LEVELS)}")


NO_DEFAULTS = REFUSED | dict.fromkeys(
    ("--fresh", "--resume-from"), "would apply to every run; give it as a flag, to one"
)
"""The keys that a project's table may not have, each with the reason."""
SETTINGS = [
    *(flag for flag in FLAGS if flag.names[0] not in NO_DEFAULTS),
    *(Flag((f"--{key}",), key.replace("-", "_")) for key in ("detach", "dry-run", "replace", "local")),
    Flag(("--include",), "include", "PATH", repeats=True, group=DATA),
    Flag(("--namespace",), "namespace", "NAME", _namespace),
    Flag(("--arena-namespace",), "arena_namespace", "NAME", _namespace),
    Flag(("--config", "--kubeconfig"), "config", "FILE"),
    Flag(("--context",), "context", "NAME"),
    Flag(("--loglevel",), "loglevel", "LEVEL", _log_level),
]


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--detach", action="store_true", help="print the job's name and leave it running")
    parser.add_argument("--dry-run", action="store_true", help="print the job and start nothing")
    parser.add_argument(
        "--replace",
        action="store_true",
        help="replace the job of this --name once it has saved; keep its output",
    )
    add_script_flags(parser, {})


def add_script_flags(parser: ArgumentParser, helps: dict[str, str]) -> None:
    """Add the arguments that `run` and `drill` share."""
    parser.usage = "%(prog)s [flags] {SCRIPT | -m MODULE | -- COMMAND} [ARG...]"
    parser.add_argument("-m", dest="module", metavar="MODULE", help="run a module, as python -m does")
    parser.add_argument(
        "--include",
        action="append",
        metavar="PATH",
        help="ship it though git ignores it; may be a glob (repeatable)",
    )
    add_job_flags(parser, FLAGS, REFUSED, _HELP | helps)
    parser.add_argument("--supervise", action="store_true", help=SUPPRESS)
    parser.add_argument(
        "command",
        metavar="SCRIPT [ARG...]",
        nargs=REMAINDER,
        help="a Python or shell script, or an executable; arguments after it are passed to it",
    )


def execute(arguments: Namespace) -> int:
    directory = working_directory()
    with project_defaults(arguments, directory, SETTINGS, NO_DEFAULTS):
        job = build(arguments)
        with connect(arguments) as client:
            try:
                job, contents = running.prepare(
                    client,
                    job,
                    client.namespace,
                    arguments.include or (),
                    replace=arguments.replace,
                    attached=not (arguments.detach or arguments.dry_run),
                )
                if contents is None:
                    return _run_here(client, job, arguments)
                return _run_on_cluster(client, job, contents, arguments)
            except JobExists:
                advice = "Use --replace, or another --name."
                raise TorchrelayError(f"Job {job.name} already exists. {advice}") from None


def build(arguments: Namespace) -> BuiltJob:
    """Build the job from the flags, as it would run on this machine."""
    check_refused(arguments, REFUSED)
    if arguments.supervise:
        raise TorchrelayError("--supervise is for 'submit': 'run' always supervises; drop it")
    if arguments.replace and not (arguments.name and arguments.name[-1]):
        raise TorchrelayError("--replace needs the name of the job to replace; add --name")
    return build_job(builder_for(arguments.command), arguments, FLAGS)


def _run_here(client: Client, job: BuiltJob, arguments: Namespace) -> int:
    manifest = client.submit(
        job, dry_run=arguments.dry_run, replace=arguments.replace, attached=not arguments.detach
    )
    if arguments.dry_run:
        _print_objects(manifest, job)
        return 0
    if arguments.detach:
        print(job.name)
        return 0
    return _follow_local(client, job, arguments)


def _run_on_cluster(client: Client, job: BuiltJob, contents: ProjectFiles, arguments: Namespace) -> int:
    paths, size = sorted(contents.paths), readable_size(contents.size)
    code = f"{len(paths)} file{'s' * (len(paths) != 1)}, {size}"
    if arguments.dry_run:
        manifest = client.submit(job, dry_run=True, replace=arguments.replace)
        warning = "the code's Secrets are left out, so if this is applied its pods never start"
        print(f"# For reading only: {warning}.\n# The code ({code}):")
        print(*(f"#   {printable(path)}" for path in paths), sep="\n")
        _print_objects(manifest, job)
        print_message(f"{warning}; drop --dry-run to start the job")
        return 0

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what is half-made is removed.
    client.submit(job, replace=arguments.replace)
    note = notifier(arguments)
    running.warn_without_output(job, note)
    if arguments.detach:
        print(job.name)
        return 0
    with _detaching(job.name, backend_flags(arguments)):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        note(f"job {job.name} is created in namespace {client.namespace}, with its code ({code})")
        return _follow_job(client, job, arguments)


def _print_objects(manifest: Manifest, job: BuiltJob) -> None:
    print_documents([manifest, *file_secrets.render(manifest, volumes.config_files(job.args))])


def working_directory() -> Path:
    try:
        return Path.cwd()
    except OSError:
        raise TorchrelayError("the working directory is gone; change to another") from None


def _follow_local(client: Client, job: BuiltJob, arguments: Namespace) -> int:
    """Follow a local job and return the exit code. Ctrl-C stops the ranks, and a second one kills them."""
    interrupts = 0

    def stop(at_once: bool) -> None:
        print_message(
            "killing the ranks" if at_once else "stopping the ranks; press Ctrl-C again to kill them"
        )
        with suppress(TorchrelayError):
            client.stop(job.name, "it was interrupted with Ctrl-C", at_once=at_once)

    def interrupt(*_: object) -> None:
        nonlocal interrupts
        interrupts += 1
        # Not in the handler itself: the code that it interrupted may hold the store's lock.
        threading.Thread(target=stop, args=(interrupts > 1,)).start()

    signal.signal(signal.SIGINT, interrupt)
    code = _follow_job(client, job, arguments)
    return 128 + signal.SIGINT if interrupts and code else code


@contextmanager
def _detaching(name: str, flags: Sequence[str]) -> Iterator[None]:
    """Say how to get back to a cluster's job after Ctrl-C, a closed pipe or a lost connection."""
    try:
        yield
    except NotFound:
        raise
    except (KeyboardInterrupt, TorchrelayError, OSError):
        job = shlex.join([name, *flags])
        print_message(
            f"job {name} is still running; follow it with '{PROGRAM} logs -f {job}', "
            f"or end it with '{PROGRAM} delete {job}'"
        )
        raise


def _follow_job(client: Client, job: BuiltJob, arguments: Namespace) -> int:
    """Print the job's output and problems until it ends, and return the exit code."""
    name, notify = job.name, notifier(arguments)
    wait = running.result_of(client, name, client.namespace)
    threading.Thread(target=_report_restarts, args=(client, name, notify), daemon=True).start()
    monitor = ProblemMonitor(client, lambda: [client.get(name)], notify, _is_not_a_restart)
    with monitor.running(), showing_progress(client, lambda: [name]):
        for line in running.follow(client, job, client.namespace, notify):
            write_bytes(line)
        finished = wait()
    return report_result(finished, client)


def _is_not_a_restart(answer: Diagnosis) -> bool:
    """Return whether `_report_restarts` leaves this diagnosis unreported."""
    return answer.verdict != diagnosis.RESTARTING and answer.kind != diagnosis.SUSPENDED


def _report_restarts(client: Client, name: str, notify: Callable[[str], None]) -> None:
    """Report each restart and suspension from its stored cause. Its condition is too brief to see."""
    reported = None
    # Whatever fails here fails in the main thread too, and is reported there.
    with suppress(TorchrelayError, OSError):
        for status in map(registry.read_status, client.watch(name)):
            if status.finished:
                return
            cause = status.supervision and status.supervision.last_cause
            if cause and cause != reported:
                suspended = f"suspended: {cause.message}" if cause.lost_steps else "suspended"
                state = suspended if status.holds(SUSPENDED) else f"restarting: {cause.message}"
                notify(f"job {name} is {state}")
            reported = cause
