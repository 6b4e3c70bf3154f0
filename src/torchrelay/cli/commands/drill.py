"""The `drill` command."""

import os
import shlex
import signal
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from torchrelay.cli.arguments import FORMATS, backend_flags, connect, duration, notifier
from torchrelay.cli.commands import run
from torchrelay.cli.config import project_defaults
from torchrelay.cli.render.output import PROGRAM, print_data, print_message, print_table
from torchrelay.client import Client
from torchrelay.client.shipping import ship
from torchrelay.drill.runner import run_drill
from torchrelay.drill.target import HANG_ANNOTATION, DrillTarget, for_drill
from torchrelay.drill.trials import FAULTS, HANG_SECONDS, DrillReport
from torchrelay.jobspec.builder import BuiltJob
from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.safe_text import printable
from torchrelay.model.schema import suggestion
from torchrelay.protocol.variables import OUTPUT_VARIABLE

_ONLY_FOR_RUN = {
    "replace": "a drill makes a job of its own, and touches no other",
    "detach": "a drill stays with its job",
    "dry_run": "a drill has to start its job",
}
"""As a project's defaults they are skipped."""
_RESUMING = dict.fromkeys(
    ("fresh", "resume_from"), "a drill starts anew, and leaves other jobs' checkpoints alone"
)
_HELP = {
    "--fresh": SUPPRESS,
    "--resume-from": SUPPRESS,
    "--name": "prefix of the job's name (default: the script's name)",
    "--retry": "ignored: each fault gets one",
    "--hang-after": f"ignored: the drill's hang is ended after {HANG_SECONDS} s",
    "--running-timeout": "ignored: see --timeout",
    "--ttl-after-finished": "ignored: see --keep",
    "--clean-task-policy": "ignored: see --keep",
}


def _faults(text: str) -> list[str]:
    names = [each.strip() for each in text.split(",")]
    if unknown := [each for each in names if each not in FAULTS]:
        raise ArgumentTypeError(f"{unknown[0]!r} is unknown; {suggestion(unknown[0], FAULTS)}")
    return names


def _timeout(text: str) -> float:
    if duration(text) < 1:
        raise ArgumentTypeError("must be 1s or more")
    return duration(text)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--faults", type=_faults, metavar="A,B", help=f"in this order (default: {','.join(FAULTS)})"
    )
    parser.add_argument(
        "--timeout",
        type=_timeout,
        default="5m",
        metavar="DURATION",
        help="for each wait: a start, a checkpoint, a recovery (default: 5m)",
    )
    parser.add_argument("--keep", action="store_true", help="stop the job at the end, and do not remove it")
    parser.add_argument(
        "--overwrite", action="store_true", help="let the script replace checkpoints from before the drill"
    )
    parser.add_argument("-o", dest="form", choices=FORMATS, default="wide", help="default: wide")
    run.add_script_flags(parser, _HELP)
    for name in _ONLY_FOR_RUN:
        parser.add_argument(f"--{name.replace('_', '-')}", action="store_true", help=SUPPRESS)


def execute(arguments: Namespace) -> int:
    for name, reason in (_ONLY_FOR_RUN | _RESUMING).items():
        if getattr(arguments, name):
            raise TorchrelayError(f"--{name.replace('_', '-')} is for 'run': {reason}; drop it")
    directory = run.working_directory()
    with project_defaults(arguments, directory, run.SETTINGS, run.NO_DEFAULTS):
        arguments.replace = False
        job = run.build(arguments)
        with connect(arguments) as client:
            report = _drill(client, job, directory, arguments)
    if arguments.form == "wide":
        show(report)
    else:
        print_data(report, arguments.form)
    if not report.passed:
        print_message(f"the drill failed: {report.problem}")
    return 0 if report.passed else 1


def _drill(client: Client, real: BuiltJob, directory: Path, arguments: Namespace) -> DrillReport:
    def notify(text: str) -> None:
        with suppress(OSError):  # A terminal that has gone must not keep the job from being removed.
            notifier(arguments)(text)

    @contextmanager
    def start(chosen: Sequence[str]) -> Iterator[DrillTarget]:
        keep = arguments.keep and bool(chosen)
        job = for_drill(
            real,
            chosen,
            stem=arguments.name[-1] if arguments.name else "",
            timeout=arguments.timeout,
            keep=keep,
            overwrite=arguments.overwrite,
            inherited_output=os.environ.get(OUTPUT_VARIABLE, "") if client.is_local else "",
        )
        job = job if client.is_local else ship(job, directory, arguments.include or ())[0]
        target = DrillTarget(client, client.submit(job, attached=True))
        try:
            notify(f"job {job.name} is created")
            yield target
        finally:
            _clean_up(target, arguments, notify, keep=keep)

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    return run_drill(
        start,
        arguments.faults or FAULTS,
        strict=arguments.faults is not None,
        timeout=arguments.timeout,
        hang_after=real.args.hang_after or dict(real.args.annotation).get(HANG_ANNOTATION, ""),
        notify=notify,
    )


def _clean_up(
    target: DrillTarget, arguments: Namespace, notify: Callable[[str], None], *, keep: bool
) -> None:
    """Stop or remove the drill's job. A failure to do so does not hide the drill's result."""
    job = shlex.join([target.name, *backend_flags(arguments)])
    try:
        if keep:
            target.stop()
            notify(f"job {target.name} is stopped and kept; see '{PROGRAM} history {job}'")
        elif output := target.remove():
            notify(f"job {target.name} is removed; whatever it saved stays in {output}")
    except NotFound:
        pass
    except TorchrelayError as error:
        print_message(f"job {target.name} is still there ({error}); end it with '{PROGRAM} delete {job}'")


def show(report: DrillReport) -> None:
    """Print the report as a table."""
    if report.log:
        print(
            "The end of the script's output:", *(f"  {printable(line)}" for line in report.log), "", sep="\n"
        )
    if trials := report.trials:
        columns: dict[str, list[object]] = {
            "FAULT": [each.fault for each in trials],
            "TARGET": [each.target or "-" for each in trials],
            "OUTCOME": [each.outcome for each in trials],
            "AT STEP": ["-" if each.last_step is None else each.last_step for each in trials],
            "BACK AT": ["-" if each.resumed_step is None else each.resumed_step for each in trials],
            "FROM": [each.resumed_from or "-" for each in trials],
            "STEPS LOST": ["-" if each.steps_lost is None else each.steps_lost for each in trials],
            "PAUSE": ["-" if each.pause_seconds is None else f"{each.pause_seconds:.2f}s" for each in trials],
            "DATA": [each.data or "-" for each in trials],
        }
        print_table(columns)
    for note in report.notes:
        print(f"Note: {printable(note)}")
    print("The drill passed.\n" if report.passed else "", end="", flush=True)
