"""Print jobs in Arena's table, JSON and YAML formats."""

from collections.abc import Sequence
from datetime import datetime, timezone

import msgspec

from torchrelay.cli.render.output import print_fields, print_section, print_table
from torchrelay.client import Instance, JobInfo, SeenEvent
from torchrelay.client.info import FORWARDED_TENSORBOARD
from torchrelay.model.supervision import Supervision
from torchrelay.model.text import printable
from torchrelay.model.units import short_duration

NONE = "N/A"
_TRACEBACK_LINES = 12
_TRAINER = "pytorchjob"


def print_jobs(jobs: Sequence[JobInfo], *, with_namespace: bool, time_title: str = "DURATION") -> None:
    header = [
        "NAMESPACE",
        "NAME",
        "STATUS",
        "TRAINER",
        time_title,
        "GPU(Requested)",
        "GPU(Allocated)",
        "NODE",
    ]
    rows = [
        [
            job.namespace,
            job.name,
            job.status,
            _TRAINER.upper(),
            short_duration(job.age if time_title == "AGE" else job.duration),
            job.requested_gpus,
            NONE if job.finished else job.allocated_gpus,
            (job.chief and job.chief.node_ip) or NONE,
        ]
        for job in jobs
    ]
    first = 0 if with_namespace else 1
    print_table(header[first:], (row[first:] for row in rows))


def print_job(job: JobInfo, *, with_gpus: bool, events: Sequence[SeenEvent] | None, why: str = "") -> None:
    print_heading(job, why)
    print_section(
        "Instances",
        ["NAME", "STATUS", "AGE", "IS_CHIEF", "GPU(Requested)", "NODE"],
        (
            [
                each.name,
                each.status,
                short_duration(each.age),
                str(each.chief).lower(),
                each.gpus,
                each.node or NONE,
            ]
            for each in job.instances
        ),
    )
    if problems := [
        *job.hints,
        *(f"{each.name}: {problem}" for each in job.instances for problem in each.problems),
    ]:
        print("\nProblems:", *(f"  {printable(problem)}" for problem in problems), sep="\n")
    cause = job.supervision and job.supervision.last_cause
    if cause and cause.traceback and not job.succeeded:
        lines = cause.traceback.splitlines()[-_TRACEBACK_LINES:]
        print("\nLast failure:", *(f"  {printable(line)}" for line in lines), sep="\n")
    if with_gpus:
        print_section(
            "GPUs",
            [
                "INSTANCE",
                "NODE(IP)",
                "GPU(Requested)",
                "GPU(IndexId)",
                "GPU(DutyCycle)",
                "GPU Memory(Used/Total)",
            ],
            ([each.name, each.node_ip or NONE, each.gpus, NONE, NONE, NONE] for each in job.instances),
        )
    if job.tensorboard:
        print(
            "\nTensorboard:\n  Your tensorboard will be available on:",
            f"  {printable(job.tensorboard)}",
            sep="\n",
        )
    if job.tensorboard.startswith(FORWARDED_TENSORBOARD):
        print(f"  while 'torchrelay tensorboard {job.name} -n {job.namespace}' runs")
    if events is not None:
        now = datetime.now(timezone.utc)
        print_section(
            "Events",
            ["SOURCE", "TYPE", "AGE", "MESSAGE"],
            (
                [
                    each.source,
                    each.type,
                    short_duration((now - each.time).total_seconds()),
                    f"[{each.reason}] {each.message}",
                ]
                for each in events
            ),
        )


def print_heading(job: JobInfo, why: str = "") -> None:
    fields = {
        "Name": job.name,
        "Status": job.status,
        "Namespace": job.namespace,
        "Priority": job.priority or NONE,
        "Trainer": _TRAINER.upper(),
        "Duration": short_duration(job.duration),
        "CreateTime": _local_time(job.created_at),
        "EndTime": _local_time(job.finished_at),
    }
    fields |= {key[0].upper() + key[1:]: value for key, value in _model(job).items() if value}
    if job.output:
        fields["Output"] = job.output
    if job.supervision:
        fields |= _supervision_fields(job.supervision)
    if job.status in ("FAILED", "RESTARTING"):
        fields["Message"] = job.message
    if why:
        fields["Why"] = why
    print_fields(fields)


def job_data(job: JobInfo, form: str) -> dict[str, object]:
    # In Arena's YAML, and only there, these three keys are all lower case.
    model = {key.lower() if form == "yaml" else key: value for key, value in _model(job).items()}
    return {
        "uuid": job.uid,
        "name": job.name,
        "namespace": job.namespace,
        "duration": f"{int(job.duration)}s",
        "status": job.status,
        "trainer": _TRAINER,
        "tensorboard": job.tensorboard,
        "chiefName": job.chief_name,
        "instances": [_instance_data(each) for each in job.instances],
        "priority": job.priority or NONE,
        "requestGPUs": job.requested_gpus,
        "allocatedGPUs": job.allocated_gpus,
        "creationTimestamp": _unix_time(job.created_at),
        **model,
        "state": job.state,
        "message": job.message,
        **({"output": job.output} if job.output else {}),
        **({"supervision": _supervision_data(job.supervision)} if job.supervision else {}),
    }


def _supervision_fields(state: Supervision) -> dict[str, str]:
    attempt, cause = state.attempt, state.last_cause
    fields = {
        "Attempt": attempt and f"{attempt.number}, world size {attempt.world_size}",
        "Start": attempt and (f"cold: {attempt.cold_reason}" if attempt.cold_reason else "warm"),
        "Step": state.step is not None and str(state.step),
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
        state.saved_at
        and f"{short_duration((datetime.now(timezone.utc) - state.saved_at).total_seconds())} ago",
    ]
    return ", ".join(fact for fact in facts if fact) if state.saved_place or state.saved_at else ""


def _supervision_data(state: Supervision) -> object:
    return msgspec.to_builtins(msgspec.structs.replace(state, credential="", history=None))


def _model(job: JobInfo) -> dict[str, str]:
    """Return the labels with which Arena records a registered model."""
    labels = job.manifest["metadata"].get("labels", {})
    return {key: labels.get(key, "") for key in ("modelName", "modelVersion", "modelSource")}


def _instance_data(instance: Instance) -> dict[str, object]:
    return {
        "ip": instance.ip,
        "status": instance.status,
        "name": instance.name,
        "age": f"{int(instance.age)}s",
        "node": instance.node or NONE,
        "nodeIP": instance.node_ip or NONE,
        "chief": instance.chief,
        "requestGPUs": instance.gpus,
        "gpuMetrics": {},
        "creationTimestamp": _unix_time(instance.created_at),
    }


def _local_time(moment: datetime | None) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S") if moment else ""


def _unix_time(moment: datetime | None) -> int:
    return int(moment.timestamp()) if moment else 0
