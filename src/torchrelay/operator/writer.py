"""Turns a plan's actions into API calls, and their results into events."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from torchrelay import plan
from torchrelay.coordinator import new_credential
from torchrelay.kube import ApiError, KubeError
from torchrelay.kube.aio import AsyncApi
from torchrelay.kube.resources import JOBS, MERGE_PATCH, SECRETS, delete_options
from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest, Meta
from torchrelay.model.pod import Deployment, Pod, Service
from torchrelay.model.status import NORMAL, WARNING, Event
from torchrelay.operator.children import Children
from torchrelay.plan import objects

_WRITES_PER_PASS = 32
"""A large job goes back to the end of the queue after this many, so that it starves no other."""


@dataclass
class Outcome:
    events: list[Event] = field(default_factory=list)
    failed: bool = False
    has_news: bool = False
    """Something was made that no watch will show."""
    refusal: str | None = None
    """Why Kubernetes calls a child invalid. Trying again will not help."""


class _Write(NamedTuple):
    children: Children[Any]
    name: str
    render: Callable[[], Manifest] | None = None
    """For a creation. Only the writes that fit in the pass are rendered."""
    doomed: Meta | None = None
    stopped: Meta | None = None

    @property
    def verb(self) -> str:
        return "Create" if self.render else "Delete" if self.doomed else "Terminate"


class Writer:
    def __init__(
        self,
        api: AsyncApi,
        site: plan.Site,
        pods: Children[Pod],
        services: Children[Service],
        deployments: Children[Deployment],
    ) -> None:
        self.credentials: dict[str, str] = {}
        """The hash of the token in each job's new Secret, by the job's UID."""
        self._api = api
        self._site = site
        self._pods = pods
        self._services = services
        self._deployments = deployments

    async def carry_out(self, job: Job, actions: tuple[plan.Action, ...]) -> Outcome:
        """Do a share of the actions. Their echoes in the watch bring the job back for the rest."""
        key = (job.namespace, job.name)
        wanted = filter(None, (self._as_write(job, action) for action in actions))
        writes = [
            *islice(
                (each for each in wanted if not each.children.is_expected(key, each.name)), _WRITES_PER_PASS
            )
        ]
        errors = await asyncio.gather(*(self._write(job, write) for write in writes))
        outcome = _summarise(job, zip(writes, errors, strict=True))
        if plan.CreateCredential() in actions:
            await self._create_credential(job, outcome)
        if plan.DeleteJob() in actions:
            await self._delete(JOBS.path(job.namespace, job.name), job.metadata)
            message = f"Deleted job: {job.name}"
            outcome.events.append(Event(type=NORMAL, reason="SuccessfulDeletePod", message=message))
        return outcome

    def forget(self, job_uid: str) -> None:
        self.credentials.pop(job_uid, None)

    async def _create_credential(self, job: Job, outcome: Outcome) -> None:
        credential, files = new_credential()
        secret = objects.render_secret(job, credential, files)
        try:
            await self._api.request("POST", SECRETS.path(job.namespace), body=secret)
        except KubeError as error:
            outcome.failed = True
            outcome.events.append(Event(type=WARNING, reason="FailedCreateSecret", message=str(error)))
        else:
            self.credentials[job.metadata.uid], outcome.has_news = credential, True

    def _as_write(self, job: Job, action: plan.Action) -> _Write | None:
        match action:
            case plan.CreatePod(replica, name):
                return _Write(self._pods, name, partial(objects.render_pod, job, replica, self._site, name))
            case plan.CreateService(replica):
                return _Write(self._services, replica.name, partial(objects.render_service, job, replica))
            case plan.CreateTensorBoard():
                return _Write(
                    self._deployments, job.tensorboard_name, partial(objects.render_tensorboard, job)
                )
            case plan.CreateTensorBoardService():
                return _Write(
                    self._services, job.tensorboard_name, partial(objects.render_tensorboard_service, job)
                )
            case plan.DeletePod(pod):
                return _Write(self._pods, pod.name, doomed=pod.metadata)
            case plan.StopPod(pod):
                return _Write(self._pods, pod.name, stopped=pod.metadata)
            case plan.DeleteService(service):
                return _Write(self._services, service.name, doomed=service.metadata)
            case plan.DeleteTensorBoard(deployment):
                return _Write(self._deployments, deployment.name, doomed=deployment.metadata)
        return None

    async def _write(self, job: Job, write: _Write) -> KubeError | None:
        key, resource = (job.namespace, job.name), write.children.resource
        write.children.expect(key, write.name)
        try:
            if write.render:
                await self._api.request("POST", resource.path(job.namespace), body=write.render())
            elif write.doomed:
                await self._delete(resource.path(job.namespace, write.name), write.doomed)
            elif write.stopped:
                # Past its deadline, a kubelet ends a pod and leaves it. The UID guards against a namesake.
                patch = {"metadata": {"uid": write.stopped.uid}, "spec": {"activeDeadlineSeconds": 1}}
                path = resource.path(job.namespace, write.name)
                await self._api.request("PATCH", path, body=patch, content_type=MERGE_PATCH)
        except KubeError as error:
            write.children.stop_expecting(key, write.name)
            return error
        return None

    async def _delete(self, path: str, target: Meta) -> None:
        """Only that very object, never a successor of the same name. One that is gone is no error."""
        try:
            await self._api.request("DELETE", path, body=delete_options(target.uid))
        except ApiError as error:
            if error.status not in (404, 409):
                raise


def _summarise(job: Job, results: Iterable[tuple[_Write, KubeError | None]]) -> Outcome:
    """One event for each kind of write in a pass: one for each object would double the writes."""
    outcome = Outcome()
    done: dict[tuple[str, str], list[str]] = {}
    problems: dict[tuple[str, str], KubeError] = {}
    for write, error in results:
        what = (write.verb, write.children.kind)
        if error is None:
            done.setdefault(what, []).append(write.name)
            continue
        problems.setdefault(what, error)
        outcome.failed = True
        vital = write.render and write.name != job.tensorboard_name
        if vital and isinstance(error, ApiError) and error.status == 422 and _blames_the_object(error):
            outcome.refusal = outcome.refusal or error.message
    for (verb, kind), names in done.items():
        message = f"{verb}d {kind.lower()}: {', '.join(names)}"
        outcome.events.append(
            Event(
                type=NORMAL,
                reason=f"Successful{verb}{kind}",
                message=message,
                subject=job.metadata.resource_version,
            )
        )
    for (verb, kind), error in problems.items():
        outcome.events.append(Event(type=WARNING, reason=f"Failed{verb}{kind}", message=str(error)))
    return outcome


def _blames_the_object(error: ApiError) -> bool:
    """Validation names a field. An admission policy's refusal does not, and may be lifted."""
    return any(cause.get("field") for cause in error.details.get("causes", ()))
