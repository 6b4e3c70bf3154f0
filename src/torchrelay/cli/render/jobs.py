"""Print jobs in Arena's table, JSON and YAML formats."""

import re
import shlex
from collections.abc import Sequence
from datetime import datetime, timezone

import msgspec

from torchrelay.cli.render import progress as figures
from torchrelay.cli.render.output import NONE, PROGRAM, print_fields, print_table
from torchrelay.client import Instance, JobInfo, RankUsage, SeenEvent
from torchrelay.client.info import FORWARDED_TENSORBOARD
from torchrelay.model.safe_text import printable
from torchrelay.model.supervision import Supervision
from torchrelay.model.units import short_duration

_TRACEBACK_LINES = 12


def print_jobs(
    jobs: Sequence[JobInfo],
    *,
    with_namespace: bool,
    time_title: str = "DURATION",
    is_wide: bool = False,
    more_columns: dict[str, list[object]] | None = None,
) -> None:
    columns: dict[str, list[object]] = {
        "NAMESPACE": [job.namespace for job in jobs],
        "NAME": [job.name for job in jobs],
        "STATUS": [job.status for job in jobs],
        "TRAINER": [job.manifest["kind"].upper() for job in jobs],
        time_title: [short_duration(job.age if time_title == "AGE" else job.duration) for job in jobs],
        "GPU(Requested)": [job.requested_gpus for job in jobs],
        "GPU(Allocated)": [NONE if job.finished else job.allocated_gpus for job in jobs],
        "NODE": [(job.chief and job.chief.node_ip) or NONE for job in jobs],
    }
    if not with_namespace:
        del columns["NAMESPACE"]
    if PROGRAM != "arena":  # Its SDK and its users' scripts know its columns.
        columns |= more_columns or {}
    if is_wide:
        steps = (progress.step if (progress := job.progress) else None for job in jobs)
        columns["STEP"] = [NONE if step is None else step for step in steps]
        columns["RESTARTS"] = [job.restarts for job in jobs]
        columns["COMMAND"] = [shlex.join(job.command) or NONE for job in jobs]
    print_table(columns)


def print_deleted(jobs: Sequence[JobInfo], *, with_namespace: bool, is_wide: bool) -> None:
    columns: dict[str, list[object]] = (
        {"NAMESPACE": [job.namespace for job in jobs]} if with_namespace else {}
    )
    columns |= {
        "NAME": [job.deleted_as for job in jobs],
        "STATUS": [job.status for job in jobs],
        "AGE": [short_duration(job.age) for job in jobs],
        "OUTPUT": [job.output or NONE for job in jobs],
    }
    if is_wide:
        columns["COMMIT"] = [re.sub(r"(?<=^\w{12})\w+", "", job.commit) or NONE for job in jobs]
        columns["COMMAND"] = [shlex.join(job.command) or NONE for job in jobs]
    print_table(columns)


def print_job(job: JobInfo, *, with_gpus: bool, events: Sequence[SeenEvent] | None, why: str = "") -> None:
    print_heading(job, why)
    pods = job.instances
    columns: dict[str, list[object]] = {
        "NAME": [each.name for each in pods],
        "STATUS": [each.status for each in pods],
        "AGE": [short_duration(each.age) for each in pods],
        "IS_CHIEF": [str(each.chief).lower() for each in pods],
        "GPU(Requested)": [each.gpus for each in pods],
        "NODE": [each.node or NONE for each in pods],
    }
    print_table(columns, section="Instances")
    if problems := [*job.hints, *(f"{each.name}: {problem}" for each in pods for problem in each.problems)]:
        print("\nProblems:", *(f"  {printable(problem)}" for problem in problems), sep="\n")
    cause = job.supervision and job.supervision.last_cause
    if cause and cause.traceback and not job.succeeded:
        lines = cause.traceback.splitlines()[-_TRACEBACK_LINES:]
        print("\nLast failure:", *(f"  {printable(line)}" for line in lines), sep="\n")
    if with_gpus:
        columns = {
            "INSTANCE": [each.name for each in pods],
            "NODE(IP)": [each.node_ip or NONE for each in pods],
            "GPU(Requested)": [each.gpus for each in pods],
        }
        ranks = figures.by_pod(job.ranks)
        titles = ("GPU(IndexId)", "GPU(DutyCycle)", "GPU Memory(Used/Total)")
        columns |= figures.gpu_columns([ranks.get(each.name, ()) for each in pods], titles)
        print_table(columns, section="GPUs")
    if job.tensorboard:
        print(f"\nTensorboard:\n  Your tensorboard will be available on:\n  {printable(job.tensorboard)}")
    if job.tensorboard.startswith(FORWARDED_TENSORBOARD):
        print(f"  while 'torchrelay tensorboard {job.name} -n {job.namespace}' runs")
    if events is not None:
        columns = {
            "SOURCE": [each.source for each in events],
            "TYPE": [each.type for each in events],
            "AGE": [_since(each.time) for each in events],
            "MESSAGE": [f"[{each.reason}] {each.message}" for each in events],
        }
        print_table(columns, section="Events")


def print_heading(job: JobInfo, why: str = "") -> None:
    fields = {
        "Name": job.name,
        "Status": job.status,
        "Namespace": job.namespace,
        "Priority": job.priority or NONE,
        "Trainer": job.manifest["kind"].upper(),
        "Duration": short_duration(job.duration),
        "CreateTime": _local_time(job.created_at),
        "EndTime": _local_time(job.finished_at),
    }
    fields |= {key[0].upper() + key[1:]: value for key, value in _model(job).items() if value}
    if PROGRAM != "arena":
        fields |= {"Command": shlex.join(job.command) or NONE, "Restarts": str(job.restarts)}
    if PROGRAM != "arena" and (commit := job.commit):
        fields["Commit"] = commit
    if job.output:
        fields["Output"] = job.output
    if job.supervision:
        fields |= _supervision_fields(job.supervision)
    if progress := job.progress:
        shown = {"Progress": figures.summary(progress), "Logged": figures.logged_values(progress)}
        fields |= {name: value for name, value in shown.items() if value}
    if job.status in ("FAILED", "RESTARTING"):
        fields["Message"] = job.message
    if why:
        fields["Why"] = why
    print_fields(fields)


def job_data(job: JobInfo, form: str) -> dict[str, object]:
    # In Arena's YAML, and only there, these three keys are all lower case.
    model = {key.lower() if form == "yaml" else key: value for key, value in _model(job).items()}
    ranks, progress = figures.by_pod(job.ranks), job.progress
    return {
        "uuid": job.uid,
        "name": job.name,
        "namespace": job.namespace,
        "duration": f"{int(job.duration)}s",
        "status": job.status,
        "trainer": job.manifest["kind"].lower(),
        "tensorboard": job.tensorboard,
        "chiefName": job.chief_name,
        "instances": [_instance_data(each, ranks.get(each.name, ())) for each in job.instances],
        "priority": job.priority or NONE,
        "requestGPUs": job.requested_gpus,
        "allocatedGPUs": job.allocated_gpus,
        "creationTimestamp": _unix_time(job.created_at),
        **model,
        "state": job.state,
        "message": job.message,
        **({"output": job.output} if job.output else {}),
        **(
            {"deletedAs": job.deleted_as, "command": job.command, "commit": job.commit}
            if job.deleted_as
            else {}
        ),
        **({"supervision": _supervision_data(job.supervision)} if job.supervision else {}),
        **({"progress": msgspec.to_builtins(progress)} if progress else {}),
    }


def _supervision_fields(state: Supervision) -> dict[str, str]:
    attempt, cause = state.attempt, state.last_cause
    fields = {
        "Attempt": attempt and f"{attempt.number}, world size {attempt.world_size}",
        "Start": attempt and (f"cold: {attempt.cold_reason}" if attempt.cold_reason else "warm"),
        "HighestStep": state.step is not None and str(state.step),
        "SavedStep": state.saved_step is not None and str(state.saved_step),
        "Checkpoint": _checkpoint(state),
        "SaveFailure": state.save_failure and state.save_failure.message,
        "RetriesUsed": str(state.retries_used),
        "LastCause": cause and f"{cause.kind}: {cause.message}",
    }
    return {name: value for name, value in fields.items() if value}


def _checkpoint(state: Supervision) -> str:
    facts = [
        state.saved_place,
        state.saved_step is not None and f"step {state.saved_step}",
        state.saved_at and f"{_since(state.saved_at)} ago",
    ]
    return ", ".join(fact for fact in facts if fact) if state.saved_place or state.saved_at else ""


def _supervision_data(state: Supervision) -> object:
    return msgspec.to_builtins(msgspec.structs.replace(state, credential="", history=None, progress=None))


def _model(job: JobInfo) -> dict[str, str]:
    """Return the labels with which Arena records a registered model."""
    labels = job.manifest["metadata"].get("labels", {})
    return {key: labels.get(key, "") for key in ("modelName", "modelVersion", "modelSource")}


def _instance_data(instance: Instance, ranks: Sequence[RankUsage]) -> dict[str, object]:
    return {
        "ip": instance.ip,
        "status": instance.status,
        "name": instance.name,
        "age": f"{int(instance.age)}s",
        "node": instance.node or NONE,
        "nodeIP": instance.node_ip or NONE,
        "chief": instance.chief,
        "requestGPUs": instance.gpus,
        "gpuMetrics": {str(gpu.gpu_index): figures.gpu_metrics(gpu) for gpu in figures.gpus_among(ranks)},
        "creationTimestamp": _unix_time(instance.created_at),
    }


def _since(moment: datetime) -> str:
    return short_duration((datetime.now(timezone.utc) - moment).total_seconds())


def _local_time(moment: datetime | None) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S") if moment else ""


def _unix_time(moment: datetime | None) -> int:
    return int(moment.timestamp()) if moment else 0
