"""The steps of `run` and `Client.run`: build a job, get it ready for its backend, and follow its output."""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchrelay.client import submit
from torchrelay.client.backend import ClusterAccess
from torchrelay.client.commit import current_commit
from torchrelay.client.info import JobInfo, describe_all
from torchrelay.client.run_command import builder_for
from torchrelay.jobspec.builder import BuiltJob, ScriptJobBuilder
from torchrelay.jobspec.options import OPTIONS, SUBMIT_ONLY, SUPERVISION, JobOptions
from torchrelay.model.errors import InvalidJob, JobNotFound, TorchrelayError
from torchrelay.model.schema import suggestion
from torchrelay.protocol.units import parse_duration
from torchrelay.protocol.variables import ATTACHED_VARIABLE, COMMIT_VARIABLE

if TYPE_CHECKING:
    from torchrelay.client.client import Client
    from torchrelay.client.shipping import ProjectFiles

RESULTS_DIRECTORY = "torchrelay-results"
_WATCH_LAG_SECONDS = 5

Target = str | os.PathLike[str] | Callable[..., object]


def build(target: Target, arguments: Iterable[object], options: Mapping[str, Any]) -> BuiltJob:
    if callable(target):
        from torchrelay.client.functions import builder_for_call

        builder = builder_for_call(target, list(arguments))
    else:
        builder = builder_for([str(each) for each in (target, *arguments)])
    known = [name for name in OPTIONS if name not in SUBMIT_ONLY]
    for name, value in options.items():
        if name not in known:
            advice = suggestion(name, known, "the options are the long flags of run, with underscores")
            raise InvalidJob(name, f"is unknown; {advice}")
        if value is not None:
            _set(builder, name, value)
    return builder.build()


def _set(builder: ScriptJobBuilder, name: str, value: Any) -> None:
    """Set an option. As on the command line, a number may stand for text, and a duration for seconds."""
    option = OPTIONS[name]
    value = f"{value.total_seconds()}s" if isinstance(value, timedelta) else value
    is_number = type(value) in (int, float)
    if name == "workers" and (value == 0 or isinstance(value, str)):
        raise InvalidJob(name, f"is {value!r}; give 1 or more, or a range such as (2, 4)")
    if name == "resume_from":
        builder.resume_from(value)
        return
    if isinstance(value, Mapping):
        value = {str(key): str(each) for key, each in value.items()}
    elif is_number and isinstance(getattr(JobOptions(), name), str):
        value = f"{value}s" if option.group == SUPERVISION else str(value)
    elif option.syntax == "seconds" and isinstance(value, str):
        try:
            value = math.ceil(parse_duration(value))
        except ValueError as error:
            raise InvalidJob(name, str(error)) from None
    builder.set_option(name, value)


def prepare(
    client: "Client",
    job: BuiltJob,
    namespace: str,
    include: Sequence[str],
    *,
    replace: bool,
    attached: bool,
    needs_files: bool = True,
) -> tuple[BuiltJob, "ProjectFiles | None"]:
    """Return the job with its commit and, for a cluster, with its output and the working directory."""
    job = submit.with_variables(job, {COMMIT_VARIABLE: current_commit()})
    if not isinstance(client.backend, ClusterAccess):
        return job, None
    from torchrelay.client.shipping import require_image, ship

    require_image(job.args)
    with suppress(JobNotFound):
        job = submit.inherit_output(client.manifest(job.name, namespace=namespace), job) if replace else job
    job = submit.with_default_output(client.backend.api, namespace, job)
    job = submit.with_variables(job, {ATTACHED_VARIABLE: "1" if attached else ""})
    return ship(job, Path.cwd(), include, needs_files=needs_files)


def warn_without_output(job: BuiltJob, notify: Callable[[str], None]) -> None:
    """Say what a cluster's job with no output will lose."""
    if job.args.code and not job.args.has_output:
        note = f"{job.name}: it has no --output, so nothing will be kept of its logs and working directory"
        fetched = f"; while this follows it, the files that it writes go to {RESULTS_DIRECTORY}/{job.name}"
        notify(note + fetched * (ATTACHED_VARIABLE in dict(job.args.env)))


def follow(client: "Client", job: BuiltJob, namespace: str, notify: Callable[[str], None]) -> Iterator[bytes]:
    """Yield the job's lines as they come, and fetch the results that no output takes."""
    lines = client.follow_all(job.name, namespace=namespace)
    if not client.is_local:
        from torchrelay.client.kubernetes.results import fetching_results

        manifest = client.manifest(job.name, namespace=namespace)

        def get_job() -> JobInfo:  # Its pods outlast its deletion.
            return describe_all([manifest], client.backend.pods(namespace, job.name))[0]

        lines = fetching_results(lines, client.backend, get_job, Path(RESULTS_DIRECTORY), notify)
    return (_labelled(line, pod, job) for pod, line in lines)


def result_of(client: "Client", name: str, namespace: str) -> Callable[[], JobInfo]:
    """Return a function that waits for a job. It watches from now on, as a TTL may remove the job."""
    seen: list[JobInfo] = []

    def watch() -> None:
        with suppress(TorchrelayError, OSError):
            seen.append(client.wait(name, namespace=namespace))

    def wait() -> JobInfo:
        try:
            return client.wait(name, namespace=namespace)
        except JobNotFound:
            watcher.join(_WATCH_LAG_SECONDS)
            if not seen:
                raise
            return seen[0]

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    return wait


def _labelled(line: bytes, pod: str, job: BuiltJob) -> bytes:
    """Return a line of output, with its pod's name if the job has several."""
    return f"[{pod.removeprefix(f'{job.name}-')}] ".encode() + line if job.args.workers > 1 else line


def print_output(lines: Iterable[bytes]) -> None:
    """Print as text, since a notebook's stdout takes no bytes."""
    for line in lines:
        sys.stdout.write(line.decode(errors="replace"))
        sys.stdout.flush()
