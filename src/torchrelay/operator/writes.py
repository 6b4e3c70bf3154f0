"""Turn a plan's actions into API writes, and the results of those into events."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import NamedTuple

import msgspec

from torchrelay import plan
from torchrelay.coordinator import new_credential
from torchrelay.dialects.kubeflow import API_VERSION
from torchrelay.kube import ApiError, KubeError, Resource
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.errors import suppress_status
from torchrelay.kube.request import retry_after_of
from torchrelay.kube.resources import (
    APPLY_PATCH,
    AS_TORCHRELAY,
    MERGE_PATCH,
    METADATA_ONLY,
    SECRETS,
    STRATEGIC_PATCH,
    delete_options,
)
from torchrelay.model.job import Job
from torchrelay.model.meta import Child, Manifest
from torchrelay.model.status import NORMAL, WARNING, Event
from torchrelay.operator.informers.children import OwnedInformers
from torchrelay.operator.informers.jobs import JobInformer, key_of
from torchrelay.plan import render
from torchrelay.plan.render.supervised import render_secret

CREATE, DELETE, TERMINATE, PATCH = "Create", "Delete", "Terminate", "Patch"
JOB = "Job"

_NAMES_IN_AN_EVENT = 12
_FAILURES_OF_A_KIND = 16


class Write(NamedTuple):
    """One API write to one object."""

    verb: str
    kind: str
    name: str
    send: Callable[[], Awaitable[None]]
    """Renders the body and sends it."""
    content: object = None
    """Tells apart two writes of one verb to one object."""
    is_required: bool = False
    """Whether the job cannot run without what it creates."""


class WriteFactory:
    """Builds the `Write` for each of the planner's actions."""

    def __init__(
        self,
        api: AsyncApi,
        planner_config: plan.PlannerConfig,
        jobs: JobInformer,
        owned: OwnedInformers,
    ) -> None:
        self._request = partial(api.request, accept=METADATA_ONLY)
        self._planner_config = planner_config
        self._jobs = jobs
        self._owned = owned

    def of(self, job: Job | None, action: plan.Action) -> Write:
        """Return the write that carries out `action`. `job` is None for an orphan's action."""
        match action:
            case plan.CreatePod(replica, name, bans) if job:
                build = partial(render.render_pod, job, replica, self._planner_config, name, bans)
                return self._creation("Pod", job, name, build)
            case plan.CreateService(replica) if job:
                build = partial(render.render_service, job, replica)
                return self._creation("Service", job, replica.name, build)
            case plan.CreateTensorBoard() if job:
                manifest = render.render_tensorboard(job, self._planner_config)
                return self._creation(manifest["kind"], job, job.tensorboard_name, lambda: manifest)
            case plan.CreateTensorBoardService() if job:
                build = partial(render.render_tensorboard_service, job, self._planner_config)
                return self._creation("Service", job, job.tensorboard_name, build)
            case plan.CreateChild(manifest) if job:
                send = partial(self._create_once, job, manifest)
                return Write(CREATE, manifest["kind"], manifest["metadata"]["name"], send)
            case plan.ApplyChild(manifest) if job:
                kind, name = manifest["kind"], manifest["metadata"]["name"]
                exists = name in self._owned[kind].owned_by(key_of(job), job.metadata.uid)
                send = partial(self._apply, job, manifest, is_ours=exists)
                return Write(PATCH if exists else CREATE, kind, name, send, manifest)
            case plan.DeleteChild(child):
                kind, uid = action.kind, child.metadata.uid
                return Write(
                    DELETE, kind, child.name, lambda: self._delete(self._path(kind, child), uid), uid
                )
            case plan.StopPod(pod):
                # Past this deadline, the kubelet kills the containers and keeps the pod, with its logs.
                return self._change("Pod", pod, {"spec": {"activeDeadlineSeconds": 1}}, verb=TERMINATE)
            case plan.RemoveFinalizer(pod, finalizer):
                patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [finalizer]}}
                return self._change("Pod", pod, patch, STRATEGIC_PATCH)
            case plan.PatchChild(child, patch):
                return self._change(action.kind, child, patch)
            case plan.PatchJob(patch) if job:
                return Write(PATCH, JOB, job.name, partial(self._jobs.patch, job, patch))
            case plan.DeleteJob() if job:
                return Write(
                    DELETE, JOB, job.name, partial(self._delete, key_of(job).path(), job.metadata.uid)
                )
        raise ValueError(f"no write carries out {type(action).__name__}")

    async def create_credential(self, job: Job) -> str:
        """Create the Secret with a job's new token, and return the token's hash."""
        credential, files = await asyncio.to_thread(new_credential)  # It packs the agent's code.
        secret = render_secret(job, credential, files)
        await self._request("POST", SECRETS.path(job.namespace), body=secret)
        return credential

    def _creation(self, kind: str, job: Job, name: str, build: Callable[[], Manifest]) -> Write:
        async def send() -> None:
            await self._request("POST", self._owned[kind].resource.path(job.namespace), body=build())

        return Write(CREATE, kind, name, send, is_required=name != job.tensorboard_name)

    async def _create_once(self, job: Job, manifest: Manifest) -> None:
        """Create the object. It is no error if the job has it already, or is to share one with no owner."""
        kind, name = manifest["kind"], manifest["metadata"]["name"]
        resource = Resource(manifest["apiVersion"], f"{kind.lower()}s")
        with suppress_status(409):
            await self._request("POST", resource.path(job.namespace), body=manifest)
            return
        found = msgspec.json.decode(
            await self._request("GET", resource.path(job.namespace, name)), type=Child
        )
        owner, is_owned = found.metadata.controller, "ownerReferences" in manifest["metadata"]
        if found.metadata.deleting or (owner and owner.uid) != (job.metadata.uid if is_owned else None):
            raise KubeError(f"{kind} {name} is there, and is not this job's; delete it, or rename the job")

    def _change(
        self, kind: str, child: Child, patch: Manifest, content_type: str = MERGE_PATCH, *, verb: str = PATCH
    ) -> Write:
        """Return a patch of `child`. It names the UID, so that a newer object of that name is spared."""
        patch = patch | {"metadata": patch.get("metadata", {}) | {"uid": child.metadata.uid}}
        return Write(
            verb, kind, child.name, lambda: self._patch(self._path(kind, child), patch, content_type), patch
        )

    def _path(self, kind: str, child: Child) -> str:
        return self._owned[kind].resource.path(child.metadata.namespace, child.name)

    async def _apply(self, job: Job, manifest: Manifest, *, is_ours: bool) -> None:
        children = self._owned[manifest["kind"]]
        path = children.resource.path(job.namespace, manifest["metadata"]["name"])
        what = f"{children.resource.plural}.{children.resource.api_version.partition('/')[0]}"
        # One that could not be watched would be applied again for ever.
        if not (error := children.refusal):
            try:
                if not is_ours and await self._has_other_owner(path, job):
                    raise KubeError(
                        f"The job's {children.kind} is not in effect: one of that name is there, "
                        "which the job does not own; rename either"
                    )
                await self._request(
                    "PATCH", path, params=AS_TORCHRELAY, body=manifest, content_type=APPLY_PATCH
                )
                return
            except ApiError as refusal:
                error = refusal
        if error.status == 404:
            cause = f"the cluster has no {what}; install that CRD and its controller"
        elif error.status == 403:
            cause = f"{error.message}; give the operator permissions on {what}, as 'torchrelay install' does"
        else:
            cause = str(error)
        raise KubeError(f"The job's {children.kind} is not in effect: {cause}") from error

    async def _has_other_owner(self, path: str, job: Job) -> bool:
        """Return whether the object exists and is not the job's.

        One that an earlier operator made for the job lacks our labels, and is adopted.
        """
        with suppress_status(404):
            owner = msgspec.json.decode(await self._request("GET", path), type=Child).metadata.controller
            return owner is None or owner.uid != job.metadata.uid
        return False

    async def _patch(self, path: str, patch: Manifest, content_type: str) -> None:
        try:
            await self._request("PATCH", path, body=patch, content_type=content_type)
        except ApiError as error:
            is_replaced = any(each.get("field") == "metadata.uid" for each in error.details.get("causes", ()))
            if error.status != 404 and not is_replaced:
                raise

    async def _delete(self, path: str, uid: str) -> None:
        """Delete the object with this UID. It is no error if that is already gone."""
        with suppress_status(404, 409):
            await self._request("DELETE", path, body=delete_options(uid))


class WriteResults:
    """The outcome of one batch of a job's writes."""

    def __init__(self) -> None:
        self.rejection: str | None = None
        """Why the API server found a child invalid. Retrying will not help."""
        self.pod_refusal: str | None = None
        """Why the API server refused a replica's pod. Empty if it took all, and None if it judged none."""
        self.retry_after = 0.0
        """The longest wait that the server asked for."""
        self._done: dict[tuple[str, str], list[str]] = {}
        self._problems: dict[tuple[str, str], Exception] = {}
        self._failures = Counter[tuple[str, str]]()

    @property
    def problem(self) -> Exception | None:
        return next(iter(self._problems.values()), None)

    def succeeded(self, write: Write) -> None:
        self._done.setdefault((write.verb, write.kind), []).append(write.name)
        if _creates_a_replica(write):
            self.pod_refusal = self.pod_refusal or ""

    def failed(self, write: Write, error: Exception) -> None:
        self._problems.setdefault((write.verb, write.kind), error)
        self._failures[write.verb, write.kind] += 1
        self.retry_after = max(self.retry_after, retry_after_of(error))
        if write.is_required and isinstance(error, ApiError) and _is_invalid_object(error):
            self.rejection = self.rejection or error.message
        # A terminating pod of the same name, or a server that sheds load, says nothing about this pod.
        if _creates_a_replica(write) and isinstance(error, ApiError) and error.status not in (409, 429):
            self.pod_refusal = self.pod_refusal or error.message.removeprefix(
                f'pods "{write.name}" is forbidden: '
            )

    def should_give_up(self, write: Write) -> bool:
        """Return whether to skip `write`. A spent quota or an overloaded server refuses every pod alike."""
        return bool(self.retry_after) or self._failures[write.verb, write.kind] >= _FAILURES_OF_A_KIND

    def is_blocked(self, write: Write) -> bool:
        """Return whether `write` patches the job after a pod's patch failed.

        The job's annotations may say that its pods are marked, and no later plan would then mark them.
        """
        return (write.verb, write.kind) == (PATCH, JOB) and (PATCH, "Pod") in self._problems

    def events(self, job: Job, subject: str) -> Iterator[Event]:
        """Yield one event for each kind of write. One for each object would double the writes."""
        for (verb, kind), names in self._done.items():
            if verb != PATCH:
                listed = ", ".join(names[:_NAMES_IN_AN_EVENT])
                more = len(names) - _NAMES_IN_AN_EVENT
                message = f"{verb}d {kind.lower()}: {listed}{f' and {more} more' if more > 0 else ''}"
                # Kubeflow's operator gives a job's own deletion the reason of a pod's.
                noun = "Pod" if kind == JOB and job.api_version == API_VERSION else kind
                yield Event(type=NORMAL, reason=f"Successful{verb}{noun}", message=message, subject=subject)
        for (verb, kind), error in self._problems.items():
            yield Event(type=WARNING, reason=f"Failed{verb}{kind}", message=str(error))


def _creates_a_replica(write: Write) -> bool:
    return (write.verb, write.kind) == (CREATE, "Pod") and write.is_required


def _is_invalid_object(error: ApiError) -> bool:
    """Return whether validation failed on a field. An admission policy names none, and may be lifted."""
    return error.status == 422 and any(cause.get("field") for cause in error.details.get("causes", ()))
