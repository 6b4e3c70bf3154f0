"""Jobs too many or too large to run, stored on either backend with the status that they would have."""

import math
import os
import random
import uuid
from datetime import datetime, timedelta, timezone

from tests.support import manifests
from tests.support.backends import LocalFixture, api_path
from tests.support.supervised import supervised
from torchrelay.dialects.registry import normalise, write_status
from torchrelay.local.store.jobs import FORMAT, JobStore, StoredState, Submission, Submitter
from torchrelay.model.history import ActivitySeconds, AttemptRecord, Cause, History
from torchrelay.model.progress import SLOW_RANK, RankRow, Slowness, TrainingProgress, format_rows
from torchrelay.model.status import RUNNING, SUCCEEDED, Condition, JobStatus
from torchrelay.model.supervision import Attempt, Supervision
from torchrelay.protocol.series import format_points

GPUS_PER_POD = 8
STEP, RESUMED_FROM = 12_700, 5000


def status_of(pods, *, state=RUNNING, slow_rank=None, names=("loss", "grad_norm", "lr"), seed=0):
    """A training in its second attempt, whose first one a GPU's fault ended."""
    now, rng, size = (
        datetime.now(timezone.utc).replace(microsecond=0),
        random.Random(seed),
        pods * GPUS_PER_POD,
    )
    start, node = now - timedelta(hours=3), f"gpu-{rng.randrange(12):02}"
    cause = Cause(
        kind="DeviceFault", message=f"rank 3 on {node} had an ECC error", attempt=1, rank=3, node=node
    )
    shape = {"pods": pods, "world_size": size, "gpus": size, "started_at": start}
    first = ActivitySeconds(queued=300, starting=90, training=4200, saving=40, hung=rng.randrange(600))
    second = ActivitySeconds(restarting=20, redone=110, training=10_670 - first.total)
    attempts = (
        AttemptRecord(
            number=1, **shape, seconds=first, first_step=0, last_step=5140, ended_at=now, cause=cause
        ),
        AttemptRecord(number=2, **shape, seconds=second, first_step=RESUMED_FROM, last_step=STEP),
    )

    def series(curve):
        return format_points([(step, curve(step) * rng.gauss(1, 0.02)) for step in range(0, STEP + 1, 100)])

    def row(rank):
        compute = rng.gauss(600, 5) + 150 * (rank == slow_rank)
        data = rng.gauss(30, 3)
        return RankRow(
            rank, data, compute, 820 - compute - data, 2, rank % 8, int(compute / 8), 61_000, 81_920
        )

    slow = Slowness(
        kind=SLOW_RANK, cause="compute", cost_percent=18, rank=slow_rank, node=node, slower_percent=24
    )
    progress = TrainingProgress(
        attempt=2,
        step=STEP,
        total_steps=STEP if state == SUCCEEDED else 20_000,
        steps_per_second=1.22,
        series={name: series(lambda step: 1.8 + 8 * math.exp(-((step / 900) ** 0.6))) for name in names},
        throughput=series(lambda _: 1.22),
        ranks=format_rows([row(rank) for rank in range(size)]),
        slowness=None if slow_rank is None else slow,
    )
    attempt = Attempt(
        number=2,
        members=",".join(f"{pod:08x}" for pod in range(pods)),
        ranks_per_pod=(GPUS_PER_POD,),
        master_host="127.0.0.1",
        master_port=1,
        started_at=start,
    )
    supervision = Supervision(
        attempt=attempt,
        last_cause=cause,
        step=STEP,
        saved_step=12_500,
        step_recorded_at=now,
        progress=progress,
        history=History(booked_until=now, attempts=attempts, activity="training"),
    )
    condition = Condition(type=state, status="True", reason=state, message="", last_transition_time=now)
    return JobStatus(conditions=(condition,), start_time=start, supervision=supervision)


class StoredJobs:
    """Adds jobs that nothing runs. A cluster must have no operator."""

    def __init__(self, backend):
        self._backend = backend
        self._api = None if isinstance(backend, LocalFixture) else backend.client.backend.api
        self._locks = []

    def add(self, name, pods, status):
        worker = manifests.role(replicas=pods, resources={"limits": {"nvidia.com/gpu": GPUS_PER_POD}})
        manifest = normalise(manifests.job(name, worker=worker, annotations=supervised()))
        manifest["metadata"]["namespace"] = self._backend.namespace
        (self._add_to_cluster if self._api else self._add_locally)(manifest, status)

    def close(self):
        while self._locks:
            os.close(self._locks.pop())

    def _add_locally(self, manifest, status):
        created = status.start_time.strftime("%Y-%m-%dT%H:%M:%SZ")
        manifest["metadata"] |= {"uid": str(uuid.uuid4()), "creationTimestamp": created, "generation": 1}
        store, caller = JobStore(), Submitter(folder=str(self._backend.folder), python="python")
        with store.locked():
            job_dir, lock = store.add(Submission(format=FORMAT, manifest=manifest, caller=caller))
            job_dir.supervisor_log.touch()
            job_dir.reserve.remove()
            job_dir.write_state(StoredState(format=FORMAT, status=status))
        # An unfinished job whose lock is free counts as abandoned.
        os.close(lock) if status.finished else self._locks.append(lock)

    def _add_to_cluster(self, manifest, status):
        request, path = self._api.request, api_path("pytorchjobs", self._backend.namespace)
        created = request("POST", path, body=manifest)
        stored = created | {"status": write_status(status)}
        request("PUT", f"{path}/{manifest['metadata']['name']}/status", body=stored)
