"""Jobs in Arena's tables, JSON and YAML."""

from collections.abc import Sequence
from datetime import datetime

from torchrelay.cli.output import print_fields, print_table, printable
from torchrelay.client import Instance, JobInfo
from torchrelay.model.duration import short_duration

NONE = "N/A"
_TRAINER = "pytorchjob"


def print_jobs(jobs: Sequence[JobInfo], *, with_namespace: bool) -> None:
    header = [
        "NAMESPACE",
        "NAME",
        "STATUS",
        "TRAINER",
        "DURATION",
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
            short_duration(job.duration),
            job.requested_gpus,
            NONE if job.finished else job.allocated_gpus,
            (job.chief and job.chief.node_ip) or NONE,
        ]
        for job in jobs
    ]
    first = 0 if with_namespace else 1
    print_table(header[first:], (row[first:] for row in rows))


def print_job(job: JobInfo) -> None:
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
    if job.status in ("FAILED", "RESTARTING"):
        fields["Message"] = job.message
    print_fields(fields)
    print("\nInstances:")
    print_table(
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
        indent="  ",
    )
    if problems := [f"  {each.name}: {problem}" for each in job.instances for problem in each.problems]:
        print("\nProblems:", *map(printable, problems), sep="\n")


def job_data(job: JobInfo) -> dict[str, object]:
    return {
        "uuid": job.uid,
        "name": job.name,
        "namespace": job.namespace,
        "duration": f"{int(job.duration)}s",
        "status": job.status,
        "trainer": _TRAINER,
        "tensorboard": "",
        "chiefName": job.chief_name,
        "instances": [_instance_data(each) for each in job.instances],
        "priority": job.priority or NONE,
        "requestGPUs": job.requested_gpus,
        "allocatedGPUs": job.allocated_gpus,
        "creationTimestamp": _unix_time(job.created_at),
        "state": job.state,
        "message": job.message,
    }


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
