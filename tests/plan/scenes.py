"""Builders of what the planner sees."""

import uuid
from datetime import datetime, timedelta, timezone

from msgspec.structs import replace

from torchrelay import plan
from torchrelay.dialects.registry import to_job
from torchrelay.model import pod as model
from torchrelay.model.meta import Meta

START = datetime(2026, 1, 1, tzinfo=timezone.utc)


def at(seconds):
    return START + timedelta(seconds=seconds)


def pod(
    replica,
    phase="Running",
    *,
    code=None,
    restarts=0,
    deleting=False,
    grace=0,
    generation=0,
    finished_at=None,
):
    name = f"train-{replica}"
    ending = None if code is None else model.Terminated(exit_code=code, finished_at=finished_at)
    container = model.ContainerStatus(
        name="pytorch", restart_count=restarts, state=model.ContainerState(terminated=ending)
    )
    uid = str(uuid.uuid5(uuid.NAMESPACE_DNS, f"{name}.{generation}"))
    return model.Pod(
        metadata=Meta(
            name=name,
            uid=uid,
            deletion_timestamp=START if deleting else None,
            deletion_grace_period_seconds=grace,
        ),
        status=model.PodStatus(phase=phase, container_statuses=(container,)),
    )


def service(replica):
    return model.Service(metadata=Meta(name=f"train-{replica}"))


class Scene:
    """A job whose status carries over from one plan to the next."""

    def __init__(self, manifest, config=plan.CLUSTER):
        self.job = to_job(manifest)
        self.config = config

    def edit(self, manifest):
        self.job = replace(to_job(manifest), status=self.job.status)

    def see(self, *pods, services=(), seconds=0):
        observed = plan.Observed(pods, services)
        self.plan = plan.plan(self.job, observed, at(seconds), self.config)
        self.job = replace(self.job, status=self.plan.status)
        again = plan.plan(self.job, observed, at(seconds), self.config)
        assert again.status == self.plan.status, "planning twice on one view must change nothing more"
        return self

    @property
    def state(self):
        return self.job.status.conditions[-1].type

    @property
    def conditions(self):
        return [(each.type, each.status) for each in self.job.status.conditions]

    def targets(self, kind):
        """The replicas that the actions of one kind are about."""
        found = [
            next(iter(vars(action).values())) for action in self.plan.actions if isinstance(action, kind)
        ]
        return [each.name.removeprefix("train-") for each in found]

    def deleted(self, kind):
        deletions = (each for each in self.plan.actions if isinstance(each, plan.DeleteChild))
        return [each.child.name.removeprefix("train-") for each in deletions if each.kind == kind]
