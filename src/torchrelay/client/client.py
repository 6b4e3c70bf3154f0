"""`Client`: the Python API for jobs."""

import builtins
import os
import sys
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from torchrelay.client.backend import (
    Applied,
    Backend,
    ClusterAccess,
    ClusterError,
    LocalControl,
    LogOptions,
    NodeInfo,
    SeenEvent,
    identity,
)
from torchrelay.client.backend_selection import create_local_backend, find_cluster, read_settings
from torchrelay.client.info import JobInfo, describe_all, unmatched_selectors
from torchrelay.client.kubernetes import kueue, service_urls
from torchrelay.client.kubernetes.backend import KubernetesBackend
from torchrelay.client.kubernetes.errors import translated_errors
from torchrelay.client.kubernetes.nodes import has_node
from torchrelay.client.kubernetes.preflight import ClusterFields
from torchrelay.client.kubernetes.train_jobs import is_train_job
from torchrelay.client.lookup import find_container, find_instance, parse_selector
from torchrelay.client.progress import without_progress_updates
from torchrelay.dialects.expansion import check_expansion
from torchrelay.dialects.registry import (
    DIALECTS,
    dialect_of,
    normalise,
    outline,
    read_status,
    to_job,
)
from torchrelay.dialects.trainer.runtimes import with_runtime
from torchrelay.kube import Config
from torchrelay.model.errors import InvalidJob, JobNotFound, NotFound, TorchrelayError, WaitTimeout
from torchrelay.model.job import QUEUE_ANNOTATION, Job
from torchrelay.model.kueue import is_submitted
from torchrelay.model.meta import Files, Manifest, as_selector
from torchrelay.model.patch import merge_patch
from torchrelay.model.safe_text import printable, short_list
from torchrelay.model.status import FAILED
from torchrelay.model.validation import (
    check_annotations,
    check_dns_label,
    is_dns_name,
    is_label_value,
    with_random_suffix,
)

if TYPE_CHECKING:
    from torchrelay.client.checkpoints.listing import Checkpoint
    from torchrelay.client.logs.lines import LogLine
    from torchrelay.client.logs.source import JobLogs
    from torchrelay.client.running import Target
    from torchrelay.client.stacks import RankStack
    from torchrelay.dialects.files import ManifestDocument
    from torchrelay.explain.diagnosis import Diagnosis
    from torchrelay.explain.history_view import JobHistory
    from torchrelay.jobspec.builder import BuiltJob


def notify_stderr(note: str) -> None:
    print(f"torchrelay: {note}", file=sys.stderr)


def _require_unfinished(job: Job, verb: str) -> None:
    if job.status.finished:
        raise TorchrelayError(f"job {job.name} has finished, so there is nothing to {verb}")


class Client:
    """Manages jobs on a cluster or on this machine. Every failure is a one-line TorchrelayError.

    `local=True` means this machine and `False` a cluster. By default TORCHRELAY_LOCAL decides, and then
    whether a cluster is configured. `notify` receives warnings and notes. With `isolate_users`, other users'
    jobs are hidden in the namespaces where Arena would hide them. `api_versions` are the dialects whose jobs
    the client sees: by default Kubeflow's and KubeDL's PyTorchJobs, and TrainJobs.
    """

    def __init__(
        self,
        *,
        local: bool | None = None,
        kubeconfig: str | Config | None = None,
        context: str | None = None,
        namespace: str | None = None,
        arena_namespace: str = "arena-system",
        isolate_users: bool = True,
        notify: Callable[[str], None] = notify_stderr,
        api_versions: Collection[str] = tuple(DIALECTS),
    ) -> None:
        if not api_versions or not set(api_versions) <= DIALECTS.keys():
            raise TorchrelayError(f"api_versions is {api_versions!r}; choose among {', '.join(DIALECTS)}")
        self._api_versions = api_versions
        self._settings = read_settings()
        for field, value in (("namespace", namespace), ("arena namespace", arena_namespace)):
            if value is not None:
                check_dns_label(field, value)
        config = find_cluster(local, kubeconfig, context, notify)
        self.backend: Backend = (
            KubernetesBackend(
                config, arena_namespace, isolate_users=isolate_users, api_versions=api_versions, notify=notify
            )
            if config
            else create_local_backend(api_versions)
        )
        self.namespace = namespace or self._settings.namespace or self.backend.default_namespace
        self._namespace_is_chosen = namespace is not None
        self._arena_namespace = arena_namespace
        self._notify = notify
        self._api = self.backend.api if isinstance(self.backend, ClusterAccess) else None
        self._find_field = ClusterFields(self._api).find if self._api else None

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.backend.close()

    @property
    def is_local(self) -> bool:
        return self._api is None

    def prepare(
        self, document: Manifest, files: Files | None = None, *, namespace: str | None = None
    ) -> Manifest:
        """Validate a manifest for this backend, and return it as `create` would store it.

        Nothing is created.
        """
        manifest, _ = self._with_runtime(normalise(document, self._find_field), (), namespace)
        return self._prepare(manifest, files, namespace)

    def _with_runtime(
        self, manifest: Manifest, others: Sequence["ManifestDocument"], namespace: str | None = None
    ) -> tuple[Manifest, builtins.list["ManifestDocument"]]:
        """Return a job with its runtime if it is a TrainJob, and those of `others` that this took."""
        if not is_train_job(manifest):
            return manifest, []
        from torchrelay.client.apply import with_its_runtime

        return with_its_runtime(manifest, others, namespace or self.namespace, self._api)

    def _prepare(self, manifest: Manifest, files: Files | None, namespace: str | None = None) -> Manifest:
        check_annotations(manifest["metadata"].get("annotations", {}), dialect_of(manifest).ANNOTATIONS)
        if manifest["apiVersion"] not in self._api_versions:
            wanted = " or ".join(self._api_versions)
            raise InvalidJob("apiVersion", f"is {manifest['apiVersion']!r}, and this client is for {wanted}")
        metadata = manifest["metadata"]
        chosen = namespace or (self.namespace if self._namespace_is_chosen else None)
        if chosen and metadata.get("namespace", chosen) != chosen:
            raise InvalidJob(
                "metadata.namespace",
                f"is {metadata['namespace']!r}, but {chosen!r} was asked for; give only one",
            )
        metadata.setdefault("namespace", chosen or self.namespace)
        if "name" not in metadata:
            metadata["name"] = with_random_suffix(metadata.pop("generateName"))
        job = to_job(manifest)
        check_expansion(job)
        for note in (*self.backend.check(job, files or {}), *DIALECTS[job.api_version].advice(job)):
            self._notify(f"{job.name}: {note}")
        return with_runtime(manifest, None) if self._api and is_train_job(manifest) else manifest

    def create(self, document: Manifest, *, namespace: str | None = None, attached: bool = False) -> Manifest:
        """Start a new job from a manifest, and return the manifest as stored.

        A local job that is `attached` stops when this client is closed or this process dies.
        """
        return self._warn_about_kueue(
            self.backend.create(self.prepare(document, namespace=namespace), attached=attached)
        )

    def submit(
        self,
        job: "BuiltJob",
        *,
        namespace: str | None = None,
        dry_run: bool = False,
        replace: bool = False,
        attached: bool = False,
    ) -> Manifest:
        """Create a job from PyTorchJobBuilder together with its files, and return its manifest.

        With `replace`, an existing job of that name saves and is deleted, once the new one has passed every
        check. The new one inherits its output, unless it names another. For `attached`, see `create`.
        """
        from torchrelay.client import submit

        old = None
        with suppress(JobNotFound):
            old = self.manifest(job.name, namespace=namespace) if replace else None
        job = submit.inherit_output(old, job) if old else job
        if old and job.args.script:
            from torchrelay.client.syntax_check import check_syntax

            check_syntax(job.args, Path.cwd())
        if self._api:
            submit.require_persistent_output(job)
            job = submit.apply_pod_security(self._api, namespace or self.namespace, job)
        # A script's job leaves out what this machine would only call unused.
        pull_secrets = () if self.is_local and job.args.script else self._settings.image_pull_secrets
        if job.args.resume_from:
            job = self._resolve_resume_from(job, namespace or self.namespace, dry_run=dry_run)
        document = job.manifest(user=self.backend.user(), default_pull_secrets=pull_secrets)
        manifest = self.prepare(document, job.files, namespace=namespace)
        for note in job.notes:
            self._notify(f"{job.name}: {note}")
        if dry_run:
            return manifest
        if self._api:
            submit.check_references(
                self._api, identity(manifest)[0], job, self._notify, strict=old is not None
            )
        if self._api and job.args.stored_files:
            if old is None:  # Refuse a name that is taken before the wait.
                self.backend.create(manifest, dry_run=True)
            submit.upload_files(self._api, manifest, job, self._notify)
        if old is None:
            created = self.backend.create(manifest, job.files, attached=attached)
        else:
            created = submit.replace_job(
                self.backend, old, manifest, job.files, self._notify, attached=attached
            )
        return self._warn_about_kueue(created)

    def run(
        self,
        target: "Target",
        /,
        *arguments: object,
        namespace: str | None = None,
        include: Sequence[str] = (),
        detach: bool = False,
        dry_run: bool = False,
        replace: bool = False,
        **options: Any,
    ) -> JobInfo:
        """Run a script or a function on each rank, as the `run` command does, and return the job.

        `target` and `arguments` are the words that follow that command's flags, or a function and its
        arguments. `options` are its long flags, with underscores. Unless `detach`, this prints the job's
        output until it has succeeded or failed.
        """
        from torchrelay.client import running

        if replace and not options.get("name"):
            raise TorchrelayError("replace needs the name of the job to replace; add name=")
        job, _ = running.prepare(
            self,
            running.build(target, arguments, options),
            namespace or self.namespace,
            [include] if isinstance(include, str) else [*map(str, include)],
            replace=replace,
            attached=not (detach or dry_run),
            needs_files=not callable(target),
        )
        manifest = self.submit(
            job, namespace=namespace, dry_run=dry_run, replace=replace, attached=not detach
        )
        if not dry_run:
            running.warn_without_output(job, self._notify)
        if dry_run or detach:
            return describe_all([manifest | {"metadata": {"uid": ""} | manifest["metadata"]}], [])[0]
        wait = running.result_of(self, job.name, namespace or self.namespace)
        try:
            running.print_output(running.follow(self, job, namespace or self.namespace, self._notify))
            finished = wait()
        except KeyboardInterrupt:
            if self.is_local:
                self.stop(job.name, "it was interrupted", namespace=namespace)
            else:
                self._notify(f"job {job.name} is still running; delete it to end it")
            raise
        self._notify(finished.message)
        return finished

    def apply(self, *files: str | os.PathLike[str], dry_run: bool = False) -> builtins.list[Applied]:
        """Create or update the jobs in YAML or JSON files; `-` is standard input.

        On a cluster, objects of other kinds are applied first. A local job uses the ConfigMaps among them.
        All are checked before any is stored, and if one fails, those that this call created are removed.
        """
        from torchrelay.client.apply import ExtraObjects, read_file, store_all
        from torchrelay.dialects.files import require_job

        documents = [found for file in files for found in read_file(os.fspath(file), self._find_field)]
        require_job(documents)
        others = [found for found in documents if not found.is_job]
        jobs = self._prepare_all([each for each in documents if each.is_job], others)
        objects = None
        if others and self._api:
            objects = ExtraObjects(self._api, others, self.namespace, is_chosen=self._namespace_is_chosen)
        if dry_run:
            manifests = [found.manifest for found in others if objects] + [each for each, _ in jobs]
            return [Applied("created", manifest) for manifest in manifests]
        applied = store_all(self.backend, jobs, objects)
        for (outcome, manifest), (_, own_files) in zip(applied[-len(jobs) :], jobs, strict=True):
            name = identity(manifest)[1]
            if outcome == "created":
                self._warn_about_kueue(manifest)
            elif read_status(manifest).finished:
                self._notify(f"{name}: it has already finished; delete it first to run it again")
            elif own_files:
                self._notify(
                    f"{name}: it keeps the ConfigMaps that it was created with; delete it to change them"
                )
        return applied

    def patch(self, name: str, patch: Manifest, *, namespace: str | None = None) -> Manifest:
        """Apply a JSON merge patch, unless it would make the job invalid."""
        key = self._key(name, namespace)
        stored = self.backend.get(*key)
        job = to_job(merge_patch(stored, patch))
        added = job.annotations.keys() - stored["metadata"].get("annotations", {}).keys()
        check_annotations(added, dialect_of(stored).ANNOTATIONS)
        check_expansion(job)
        return self.backend.patch(*key, patch)

    def scale(self, name: str, workers: int, *, namespace: str | None = None) -> Manifest:
        """Change the number of pods, a Master included. Spares come on top.

        A supervised job saves, and resumes at the new size.
        """
        manifest = self.manifest(name, namespace=namespace)
        job = to_job(manifest)
        _require_unfinished(job, "scale")
        patch = dialect_of(manifest).scale_patch(job, workers)
        if self._api and workers != job.training_size and kueue.allow_resize(self._api, job, self._notify):
            self._notify(f"{name}: it runs only once Kueue admits it at this size; 'why' tells if it fits")
        scaled = self.patch(name, patch, namespace=job.namespace)
        if not (job.supervised or job.elastic or job.suspended or workers == job.training_size):
            self._notify(f"{name}: pods that exist keep the old world size; suspend and resume the job")
        return scaled

    def suspend(self, name: str, *, namespace: str | None = None) -> Manifest:
        """Remove the job's pods until it is resumed. They get their grace period to save."""
        manifest = self.manifest(name, namespace=namespace)
        job = to_job(manifest)
        changed = self._set_suspended(manifest, job, True)
        if failure := job.status.supervision and job.status.supervision.save_failure:
            self._notify(f"{name}: the stop may lose steps, as {failure.message}; 'why' tells if it did")
        return changed

    def resume(self, name: str, *, namespace: str | None = None) -> Manifest:
        """Let a suspended job run again."""
        manifest = self.manifest(name, namespace=namespace)
        job = to_job(manifest)
        if job.queued and not (
            isinstance(self.backend, LocalControl) and self.backend.gpu_wait(job.namespace, name)
        ):
            self._notify(f"{name}: it still waits for its queue, which holds it by {QUEUE_ANNOTATION}")
        return self._set_suspended(manifest, job, False)

    def stop(self, name: str, cause: str, *, namespace: str | None = None, at_once: bool = False) -> None:
        """End a local job's processes, with SIGTERM first unless `at_once`. It fails, and its logs stay."""
        if not isinstance(self.backend, LocalControl):
            raise ClusterError("only a local job can be stopped; on a cluster, delete the job")
        self.backend.stop(*self._key(name, namespace), cause, at_once=at_once)

    def delete(self, name: str, *, namespace: str | None = None) -> Manifest:
        """Delete the job and its pods and files, but not its output or record. Return a Kubernetes Status."""
        return self._delete(*self._key(name, namespace))

    def delete_all(self, selector: str, *, namespace: str | None = None) -> Iterator[JobInfo]:
        """Delete the jobs whose labels match, yielding each."""
        yield from self._delete_each(self.list(selector=selector, namespace=namespace, tensorboards=False))

    def prune(
        self, since: float, *, namespace: str | None = None, all_namespaces: bool = False
    ) -> Iterator[JobInfo]:
        """Delete the finished jobs that were created at least `since` seconds ago, yielding each."""
        jobs = self.list(namespace=namespace, all_namespaces=all_namespaces, tensorboards=False)
        yield from self._delete_each(job for job in jobs if job.finished and job.age >= since)

    def prune_records(
        self, since: float, *, namespace: str | None = None, all_namespaces: bool = False
    ) -> Iterator[JobInfo]:
        """Remove the records of deleted jobs created at least `since` seconds ago, yielding each job.

        Their outputs stay. If one cannot be removed, the others still are before the error is raised.
        """
        from torchrelay.client.records.deleted import remove_records

        jobs = self.list_deleted(namespace=namespace, all_namespaces=all_namespaces)
        yield from remove_records(self.backend, [job for job in jobs if job.age >= since], self._notify)

    def manifest(self, name: str, *, namespace: str | None = None) -> Manifest:
        """Return the job as stored, with its status."""
        return self.backend.get(*self._key(name, namespace))

    def get(self, name: str, *, namespace: str | None = None) -> JobInfo:
        """Return the job with its pods, its output, its TensorBoard and hints on why it may be stuck."""
        job = self._get_basic(name, namespace)
        if self._api:
            [job] = kueue.with_queuing(self._api, job.namespace, [job])
        hints = {
            f"no node has the labels {as_selector(labels)}; label one, or change the selector": None
            for labels in unmatched_selectors(job)
            if self._api and not has_node(self._api, labels)
        }
        if failure := read_status(job.manifest).replica_failure:
            hints[f"the cluster refuses its pods: {failure.message}"] = None
        urls = self.backend.tensorboards(job.namespace, job.name) if is_label_value(job.name) else {}
        return replace(
            job,
            hints=tuple(hints),
            tensorboard=urls.get((job.namespace, job.name), job.tensorboard),
            output=self.backend.output(job.manifest),
        )

    def list(
        self,
        *names: str,
        selector: str | None = None,
        namespace: str | None = None,
        all_namespaces: bool = False,
        tensorboards: bool = True,
    ) -> builtins.list[JobInfo]:
        """List jobs, newest first. The number of requests does not grow with the jobs, apart from paging.

        With `names`, list only those, and raise JobNotFound if one is missing. `selector` is a label
        selector.
        """
        scope = None if all_namespaces else namespace or self.namespace
        matches = None if selector is None else parse_selector(selector)
        manifests = self.backend.jobs(scope, selector or "")
        if matches:
            manifests = [each for each in manifests if matches(each["metadata"].get("labels", {}))]
        if names:
            present = {each["metadata"]["name"] for each in manifests}
            if missing := [name for name in names if name not in present]:
                raise JobNotFound(scope or "*", missing[0])
            manifests = [each for each in manifests if each["metadata"]["name"] in names]
        if not manifests:
            return []
        manifests.sort(key=lambda each: each["metadata"].get("creationTimestamp", ""), reverse=True)
        urls = self.backend.tensorboards(scope, None) if tensorboards else {}
        jobs = describe_all(manifests, self.backend.pods(scope, None))
        jobs = kueue.with_queuing(self._api, scope, jobs) if self._api else jobs
        return [replace(job, tensorboard=urls.get(identity(job.manifest), job.tensorboard)) for job in jobs]

    def list_deleted(
        self,
        *names: str,
        selector: str | None = None,
        namespace: str | None = None,
        all_namespaces: bool = False,
    ) -> builtins.list[JobInfo]:
        """List the deleted jobs that have left a record, newest first. Ask for one by `deleted_as`."""
        from torchrelay.client.records.deleted import list_deleted

        scope = None if all_namespaces else namespace or self.namespace
        matches = parse_selector(selector) if selector is not None else lambda _: True
        return [
            job
            for job in list_deleted(self.backend, scope, None, partial(self.backend.jobs, scope))
            if matches(job.manifest["metadata"].get("labels", {}))
            if not names or {job.name, job.deleted_as} & {*names}
        ]

    def events(self, job: JobInfo) -> builtins.list[SeenEvent]:
        """Return the events of the job and of its pods, oldest first."""
        return sorted(self.backend.events(job), key=lambda each: each.time)

    def nodes(self, *names: str) -> builtins.list[NodeInfo]:
        """Return the named nodes, or all of them."""
        known = {node.name: node for node in self.backend.nodes()}
        if unknown := [name for name in names if name not in known]:
            raise NotFound(f"there is no node {unknown[0]!r}; 'top node' lists them")
        return [known[name] for name in names or known]

    def watch(
        self, name: str | None = None, *, namespace: str | None = None, timeout: float | None = None
    ) -> Generator[Manifest, None, None]:
        """Yield each job's manifest now and at every change, until the timeout.

        With a name, raise NotFound if the job is missing or gets deleted.
        """
        scope = self._key(name, namespace)[0] if name is not None else namespace or self.namespace
        seen = False
        with closing(self.backend.watch(scope, name, timeout)) as changes:
            for change, manifest in changes:
                if change != "SYNCED":
                    seen = True
                    yield manifest
                if name and change == "DELETED":
                    raise NotFound(f"job {name} was deleted before it finished")
                if name and not seen:
                    raise JobNotFound(scope, name)

    def wait(self, name: str, *, namespace: str | None = None, timeout: float | None = None) -> JobInfo:
        """Wait until the job has succeeded or failed and return it, or raise WaitTimeout."""
        state = ""
        with closing(self.watch(name, namespace=namespace, timeout=timeout)) as versions:
            for manifest in versions:
                status = read_status(manifest)
                if status.finished:
                    return self._with_pods(manifest)
                state = status.state
        raise WaitTimeout(f"job {name} is still {state} after {timeout:g} s; wait again, or allow more time")

    def wait_all(
        self,
        *names: str,
        selector: str | None = None,
        namespace: str | None = None,
        timeout: float | None = None,
    ) -> Iterator[JobInfo]:
        """Yield each job that `list` returns now, as it finishes. One that is deleted first counts as failed.

        One watch serves them all. WaitTimeout names those that are left.
        """
        jobs = self.list(*names, selector=selector, namespace=namespace, tensorboards=False)
        if not jobs:
            raise NotFound(
                f"no job in namespace {namespace or self.namespace} matches; 'list' shows those there are"
            )
        return self._wait_all(jobs[::-1], timeout)

    def logs(
        self,
        name: str,
        *,
        namespace: str | None = None,
        instance: str | None = None,
        container: str | None = None,
        options: LogOptions = LogOptions(),  # noqa: B008
    ) -> Iterator[bytes]:
        """Yield the output of one container, by default the training container of the chief's pods.

        Like `log_lines`, `history`, `why`, `copy` and `checkpoints`, it also answers for a deleted job.
        """
        from torchrelay.client.logs.containers import read_one

        job = self._find(name, namespace)
        options = replace(options, follow=False) if job.deleted_as else options
        yield from read_one(self._log_source(job), job, instance, container, options)

    def log_lines(
        self,
        name: str,
        *,
        namespace: str | None = None,
        rank: int | None = None,
        attempt: int | None = None,
        instance: str | None = None,
        container: str | None = None,
        options: LogOptions = LogOptions(),  # noqa: B008
    ) -> Iterator["LogLine"]:
        """Yield the matching lines of all pods in time order, each with its rank and attempt.

        Logs of pods that are gone come from the job's record or history. `options.tail` applies to the merged
        result. With `options.follow`, new lines follow as they come, until the job or the `attempt` ends.
        """
        from torchrelay.client.logs.ranks import read_lines

        job = self._find(name, namespace)
        options = replace(options, follow=False) if job.deleted_as else options
        return read_lines(self._log_source(job), job, rank, attempt, instance, container, options)

    def follow_all(
        self, name: str, *, namespace: str | None = None, instances: Iterable[str] | None = None
    ) -> Iterator[tuple[str, bytes]]:
        """Yield the training containers' lines as they come, each with its pod's name.

        By default, of all pods.
        """
        from torchrelay.client.logs.containers import follow_all

        job = self._get_basic(name, namespace)
        return follow_all(self._log_source(job), job, instances)

    def stacks(
        self, name: str, *, namespace: str | None = None, instance: str | None = None
    ) -> builtins.list["RankStack"]:
        """Return the stack traces of each rank of a supervised job. Training continues."""
        from torchrelay.client.stacks import read_stacks

        job = self._get_basic(name, namespace)
        return read_stacks(
            self.backend, job, [find_instance(job, instance)] if instance else [*job.instances]
        )

    def debug(self, name: str, *, namespace: str | None = None, rank: int | None = None) -> int:
        """Attach this terminal to pdb in a rank that is held or at a breakpoint. Return the exit code."""
        from torchrelay.client.debugging import open_debugger

        return open_debugger(self.backend, self._get_basic(name, namespace), rank)

    def history(self, name: str, *, namespace: str | None = None) -> "JobHistory":
        """Return the job's attempts, and how its time was spent."""
        from torchrelay.explain.history_view import history_of

        return history_of(
            outline(self._find(name, namespace, with_pods=False).manifest), datetime.now(timezone.utc)
        )

    def why(self, name: str, *, namespace: str | None = None) -> "Diagnosis":
        """Return whether the job is training and, if not, the cause, the evidence and what to do next."""
        from torchrelay.client.diagnosis import diagnose

        return diagnose(self.backend, self._find(name, namespace))

    def attach(
        self,
        name: str,
        command: Sequence[str] = ("sh",),
        *,
        namespace: str | None = None,
        instance: str | None = None,
        container: str | None = None,
    ) -> int:
        """Run a command in a pod, by default the chief, on this process's terminal. Returns its exit code."""
        found = find_instance(self._get_basic(name, namespace), instance)
        status = find_container(found, container or found.container)
        if not (status and status.state.running):
            raise NotFound(f"pod {found.name} is {found.status}, and only a running container can be entered")
        return self.backend.attach(found.pod, status.name, command)

    def copy(
        self,
        name: str,
        path: str,
        destination: str | os.PathLike[str],
        *,
        namespace: str | None = None,
        instance: str | None = None,
        image: str = "",
    ) -> Path:
        """Copy a file or directory from the job, as `cp -r` would, and return the path of the copy.

        An empty `path` means the job's output. A relative one is tried there, then in the working directory.
        `name` may also be `pvc/CLAIM`, which a temporary pod of `image` mounts.
        """
        from torchrelay.client.transfer.copy import copy_from

        job, path = self._with_files(name, path, namespace, image)
        get_job = partial(self._find, name, namespace) if job.uid else lambda: job
        return copy_from(self.backend, job, get_job, instance, path, os.fspath(destination), self._notify)

    def upload(
        self,
        source: str | os.PathLike[str],
        name: str,
        path: str = "",
        *,
        namespace: str | None = None,
        instance: str | None = None,
        image: str = "",
    ) -> str:
        """Copy a local file or directory to the job, as `cp -r` would, and return the path of the copy.

        A relative `path` is in the job's output. For `name` and `image`, see `copy`.
        """
        from torchrelay.client.transfer.upload import upload

        job, path = self._with_files(name, path, namespace, image)
        copied = upload(self.backend, job, instance, os.fspath(source), path, self._notify)
        return copied if job.uid else f"{name}:{copied.removeprefix(f'/{name}').lstrip('/')}"

    def checkpoints(self, name: str, *, namespace: str | None = None) -> builtins.list["Checkpoint"]:
        """List the checkpoints that the job's Session or callback saved, newest first.

        With a slash, `name` is a directory of this machine or a URL.
        """
        from torchrelay.client.checkpoints import listing

        if "/" in name:
            return listing.of_directory(name)
        scope = namespace or self.namespace
        try:
            job = self._find(name, scope, waits=True)
        except JobNotFound:  # Its record may have been pruned.
            self._key(name, scope)
            output = (
                self.backend.default_output(scope, name) if isinstance(self.backend, LocalControl) else ""
            )
            if not os.path.isdir(output):  # noqa: PTH112
                raise
            return listing.at_location(output, f"{scope}/{name}")
        return listing.of_job(self.backend, job, self._notify)

    def forward_tensorboard(
        self,
        name: str,
        on_ready: Callable[[str], None],
        *,
        namespace: str | None = None,
        port: int | None = None,
    ) -> None:
        """Port-forward the job's TensorBoard until interrupted, and call `on_ready` with its URL.

        A local job's needs no forwarding, so for one this returns at once.
        """
        from torchrelay.client.kubernetes.port_forward import serve_tensorboard

        if not self._api:
            if not (url := self.get(name, namespace=namespace).tensorboard):
                raise NotFound(f"job {name} has no TensorBoard; start it with --tensorboard")
            return on_ready(url)
        job = self._get_basic(name, namespace)
        with translated_errors():
            return serve_tensorboard(self._api, job, port, on_ready, self._notify)

    def log_viewer(self, name: str, *, namespace: str | None = None) -> str:
        """Return the address of the chief's log in the Kubernetes dashboard."""
        pod = find_instance(self._get_basic(name, namespace), None).pod
        if not self._api:
            raise TorchrelayError(
                "this machine has no Kubernetes dashboard; read the job's output with 'logs' or 'ui'"
            )
        with translated_errors():
            return service_urls.log_viewer(self._api, pod, self._arena_namespace)

    def _resolve_resume_from(self, job: "BuiltJob", namespace: str, *, dry_run: bool) -> "BuiltJob":
        from torchrelay.client.checkpoints.resume_from import ResumeResolver

        manifest = job.manifest(default_pull_secrets=self._settings.image_pull_secrets)
        manifest["metadata"] |= {"namespace": namespace, "uid": ""}
        get_job = partial(self._get_basic, namespace=namespace)
        return ResumeResolver(self.backend, job, manifest, get_job, self._notify, dry_run=dry_run).resolve()

    def _get_basic(self, name: str, namespace: str | None) -> JobInfo:
        """Return the job and its pods, without the details that take further requests."""
        return self._with_pods(self.manifest(name, namespace=namespace))

    def _find(
        self, name: str, namespace: str | None, *, with_pods: bool = True, waits: bool = False
    ) -> JobInfo:
        """Return a live or a deleted job. It `waits` for a deleted one's pods to leave their files."""
        live, missing = None, None
        try:
            live = self.manifest(name.partition("~")[0], namespace=namespace)
        except JobNotFound as error:
            missing = error
        if live and "~" not in name:
            return self._with_pods(live) if with_pods else describe_all([live], [])[0]
        from torchrelay.client.records.deleted import find_deleted

        scope = namespace or self.namespace
        if not (job := find_deleted(self.backend, scope, name, live, self._notify, waits=waits)):
            raise (
                missing
                if missing and "~" not in name
                else JobNotFound(scope, printable(name), "list --deleted")
            )
        return job

    def _with_files(self, name: str, path: str, namespace: str | None, image: str) -> tuple[JobInfo, str]:
        """Return the job that `cp` names or one that stands for a claim, and the path as that sees it."""
        if "/" not in name:
            return self._find(name, namespace, waits=True), path
        from torchrelay.client.transfer.claims import as_job

        return as_job(self.backend, namespace or self.namespace, name, path, image)

    def _log_source(self, job: JobInfo) -> "JobLogs":
        from torchrelay.client.logs.source import JobLogs

        def watch() -> Generator[JobInfo, None, None]:
            with closing(self.watch(job.name, namespace=job.namespace)) as manifests:
                yield from map(self._with_pods, without_progress_updates(manifests))

        def get_job() -> JobInfo:
            return (
                self._with_pods(job.manifest) if job.deleted_as else self._get_basic(job.name, job.namespace)
            )

        return JobLogs(self.backend, get_job, watch, self._notify)

    def _delete(self, namespace: str, name: str, uid: str | None = None) -> Manifest:
        status = self.backend.delete(namespace, name, uid)
        if "message" in status:
            self._notify(f"{name}: {status['message']}")
        return status

    def _delete_each(self, jobs: Iterable[JobInfo]) -> Iterator[JobInfo]:
        for job in jobs:
            with suppress(JobNotFound):
                self._delete(job.namespace, job.name, job.uid)
                yield job

    def _set_suspended(self, manifest: Manifest, job: Job, suspend: bool) -> Manifest:
        _require_unfinished(job, "suspend" if suspend else "resume")
        if not (self._api and kueue.set_active(self._api, job, not suspend)):
            return self.patch(job.name, dialect_of(manifest).suspend_patch(suspend), namespace=job.namespace)
        if job.suspended and not suspend:
            self._notify(f"{job.name}: it is in its queue, and runs once Kueue admits it")
        return manifest

    def _warn_about_kueue(self, created: Manifest) -> Manifest:
        """Warn if Kueue will wait for an elastic job's full size. Its webhook may have added the queue."""
        job = to_job(created) if self._api and is_submitted(outline(created)) else None
        if job and job.smallest_size < job.size:
            self._notify(
                f"{job.name}: Kueue admits it only when all {job.size} pods fit, "
                f"though it can train with {job.smallest_size}; ask for fewer to start sooner"
            )
        return created

    def _key(self, name: str, namespace: str | None) -> tuple[str, str]:
        namespace = namespace or self.namespace
        if not is_dns_name(name):
            raise JobNotFound(namespace, repr(name))
        return namespace, name

    def _with_pods(self, manifest: Manifest) -> JobInfo:
        namespace, name = identity(manifest)
        # A longer name cannot be a label's value, so such a job has no pods.
        pods = self.backend.pods(namespace, name) if is_label_value(name) else []
        return describe_all([manifest], pods)[0]

    def _prepare_all(
        self, jobs: Iterable["ManifestDocument"], others: Sequence["ManifestDocument"]
    ) -> builtins.list[tuple[Manifest, Files]]:
        """Return each job, and on this machine the ConfigMaps that it takes. There the rest is skipped."""
        from torchrelay.client.apply import local_files

        skipped = beside = others if self.is_local else []
        prepared: dict[tuple[str, str], tuple[Manifest, Files]] = {}
        for source, document in jobs:
            document, runtimes = self._with_runtime(document, others)
            files, used = local_files(document, beside, self.namespace)
            skipped = [found for found in skipped if found not in (*used, *runtimes)]
            try:
                manifest = self._prepare(document, files)
            except InvalidJob as error:
                raise error.found_in(source) from None
            key = identity(manifest)
            if key in prepared:
                raise InvalidJob("metadata.name", f"{key[1]!r} names two jobs; rename one", source)
            prepared[key] = manifest, files
        if skipped:
            names = (f"{each['kind']} {each['metadata']['name']}" for _, each in skipped)
            self._notify(printable(f"skipped on this machine: {', '.join(names)}"))
        return builtins.list(prepared.values())

    def _wait_all(self, jobs: Sequence[JobInfo], timeout: float | None) -> Iterator[JobInfo]:
        yield from (job for job in jobs if job.finished)
        awaited = {job.uid: job for job in jobs if not job.finished}
        if not awaited:
            return
        unseen = set(awaited)
        with closing(self.backend.watch(jobs[0].namespace, None, timeout)) as changes:
            for change, manifest in changes:
                uid = manifest.get("metadata", {}).get("uid")
                unseen.discard(uid)
                if change == "SYNCED":
                    yield from (_deleted(awaited.pop(each)) for each in unseen)
                elif uid in awaited and read_status(manifest).finished:
                    del awaited[uid]
                    yield self._with_pods(manifest)
                elif uid in awaited and change == "DELETED":
                    yield _deleted(awaited.pop(uid))
                if not awaited:
                    return
        left = sorted(job.name for job in awaited.values())
        raise WaitTimeout(
            f"{len(left)} of {len(jobs)} jobs had not finished after {timeout:g} s ({short_list(left, 5)}); "
            "wait again, or allow more time"
        )


def _deleted(job: JobInfo) -> JobInfo:
    return replace(job, state=FAILED, message=f"job {job.name} was deleted before it finished", instances=())
