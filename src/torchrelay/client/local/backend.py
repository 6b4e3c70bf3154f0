"""The backend that runs jobs as processes on this machine."""

import getpass
import math
import os
import posixpath
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime, timezone
from pathlib import Path

from msgspec.structs import replace

from torchrelay.client.backend import Feed, GpuUser, LogOptions, NodeInfo, SeenEvent, Write, identity
from torchrelay.client.info import BROKEN_REASON, Instance, JobInfo, describe_all
from torchrelay.client.local import supervisors
from torchrelay.client.local.caller import (
    check,
    choose_output,
    describe_caller,
    holds_files,
    search_path,
)
from torchrelay.client.local.source_snapshot import take_snapshot
from torchrelay.client.local.supervisors import read_submission
from torchrelay.client.logs.lines import format_stamp
from torchrelay.client.transfer import tar_stream
from torchrelay.dialects import kubeflow, registry
from torchrelay.dialects.output import declared_output, keeps_record
from torchrelay.dialects.registry import DIALECTS
from torchrelay.local.store import disk, logs
from torchrelay.local.store.jobs import (
    FORMAT,
    DamagedJob,
    JobDirectory,
    JobStore,
    StopRequest,
    StoredState,
    Submission,
)
from torchrelay.model.deleted import kept_of
from torchrelay.model.errors import InvalidJob, JobNotFound, TorchrelayError
from torchrelay.model.job import QUEUE_ANNOTATION, Job, Role, is_within
from torchrelay.model.meta import Files, Manifest
from torchrelay.model.patch import merge_patch
from torchrelay.model.pod import Pod
from torchrelay.plan.lifecycle import expires_at
from torchrelay.plan.local import check_runnable
from torchrelay.plan.render.common import LOOPBACK
from torchrelay.protocol.launch import BUNDLE_FILE


class LocalBackend:
    """Implements `Backend` and `LocalControl`."""

    default_namespace = "default"

    def __init__(self, api_versions: Collection[str] = DIALECTS) -> None:
        self._api_versions = api_versions
        self._store = JobStore()
        self._store.make_private()
        self._lifelines: list[int] = []

    def check(self, job: Job, files: Files) -> list[str]:
        return check(job, files, self._store)

    def create(
        self, manifest: Manifest, files: Files | None = None, *, attached: bool = False, dry_run: bool = False
    ) -> Manifest:
        """Store the job and start its supervisor.

        If `attached`, it stops with this backend or this process.
        """
        if dry_run:
            return manifest
        stamp = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
        metadata = manifest["metadata"] | {
            "uid": str(uuid.uuid4()),
            "creationTimestamp": stamp,
            "generation": 1,
        }
        job, caller = registry.to_job(manifest), describe_caller()
        submission = Submission(
            format=FORMAT,
            manifest=manifest | {"metadata": metadata},
            caller=caller,
            files=files or {},
            output=choose_output(job, caller, self._store),
        )
        with self._locked():
            with suppress(JobNotFound, DamagedJob):
                if _has_expired(old := self._store.find(*identity(manifest))):
                    self._remove(old)
            job_dir, lock = self._store.add(submission)
            lifeline = None
            try:
                take_snapshot(job_dir.sources, job, caller, self._store.home)
                if attached:
                    lifeline, held_end = os.pipe()
                    self._lifelines.append(held_end)
                supervisors.start(job_dir, lock, lifeline)
            except BaseException:
                self._store.remove(job_dir)
                raise
            finally:
                os.close(lock)
                if lifeline is not None:
                    os.close(lifeline)
            return _manifest_of(job_dir)

    def patch(self, namespace: str, name: str, patch: Manifest, *, dry_run: bool = False) -> Manifest:
        job_dir = self._open(namespace, name)
        with self._locked():
            submission = job_dir.submission()
            old = submission.manifest
            new = registry.normalise(merge_patch(old, patch))
            if new["apiVersion"] != old["apiVersion"]:
                raise InvalidJob("apiVersion", "a job's dialect cannot change; create a new job")
            if (new["metadata"].get("namespace"), new["metadata"].get("name")) != (namespace, name):
                raise InvalidJob("metadata", "a job's name and namespace cannot change; create a new job")
            check_runnable(registry.to_job(new), submission.caller.gpus, os.cpu_count() or 1)
            new["metadata"] |= {key: old["metadata"][key] for key in ("uid", "creationTimestamp")}
            new["metadata"]["generation"] = old["metadata"]["generation"] + (new["spec"] != old["spec"])
            if not dry_run:
                job_dir.write_submission(replace(submission, manifest=new))
            return _manifest_of(job_dir)

    def stop(self, namespace: str, name: str, cause: str, *, at_once: bool = False) -> None:
        with self._locked():
            self._store.find(namespace, name).request_stop(StopRequest(cause=cause, at_once=at_once))

    def delete(self, namespace: str, name: str, uid: str | None = None) -> Manifest:
        """Stop the job, wait until its processes are gone, and remove it."""
        with suppress(DamagedJob):
            self._open(namespace, name)
        with self._locked():
            job_dir = self._store.find(namespace, name)
            if uid not in (None, str(job_dir.path)) and supervisors.uid_of(job_dir) != uid:
                raise JobNotFound(namespace, name)
            deletion = supervisors.PendingDeletion(job_dir)
        with deletion.lock:
            deletion.wait()
            with self._locked():
                # Meanwhile someone else may have deleted the job, and made another of its name.
                if job_dir.has_lock(deletion.lock):
                    self._remove(job_dir)
        names = DIALECTS[deletion.api_version]
        status: Manifest = {"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success"}
        status["details"] = {"name": name, "group": names.GROUP, "kind": names.PLURAL, "uid": deletion.uid}
        if holds_files(deletion.output):
            status["message"] = f"its output stays in {deletion.output}"
        return status

    def get(self, namespace: str, name: str) -> Manifest:
        with self._disk_errors():
            return _manifest_of(self._open(namespace, name))

    def jobs(self, namespace: str | None, selector: str = "") -> list[Manifest]:
        return self._snapshot(namespace, None, lambda each: self.get(each.namespace, each.name))

    def watch(
        self, namespace: str | None, name: str | None, timeout: float | None
    ) -> Generator[tuple[str, Manifest], None, None]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        finished: dict[Path, tuple[int, Manifest]] = {}

        def read(job_dir: JobDirectory) -> Manifest:
            """Read a finished job again only if a file has been replaced in its directory."""
            try:
                changed_at = job_dir.path.stat().st_ctime_ns
            except FileNotFoundError:
                raise JobNotFound(job_dir.namespace, job_dir.name) from None
            if job_dir.path in finished and finished[job_dir.path][0] == changed_at:
                return finished[job_dir.path][1]
            manifest = _manifest_of(self._open(job_dir.namespace, job_dir.name, expire=False))
            if registry.read_status(manifest).finished:
                finished[job_dir.path] = changed_at, manifest
            return manifest

        known = {job["metadata"]["uid"]: job for job in self._snapshot(namespace, name, read)}
        yield from (("ADDED", job) for job in known.values())
        yield "SYNCED", {}
        while time.monotonic() < deadline:
            # Watching a sweep must not take a core from it.
            time.sleep(min(supervisors.POLL_SECONDS * (1 + len(known) // 5), 1))
            latest = {job["metadata"]["uid"]: job for job in self._snapshot(namespace, name, read)}
            yield from (("DELETED", job) for uid, job in known.items() if uid not in latest)
            for uid, job in latest.items():
                if job != known.get(uid):
                    yield "MODIFIED" if uid in known else "ADDED", job
            known = latest

    def pods(self, namespace: str | None, job_name: str | None) -> list[Pod]:
        return [pod for _, state in self._states(namespace, job_name) for pod in state.pods]

    def read_log(self, pod: Pod, container: str, options: LogOptions) -> Generator[bytes, None, None]:
        def more_may_come() -> bool:
            try:
                pods = job_dir.state().pods if options.follow and job_dir.has_processes() else ()
            except JobNotFound:
                return False
            return any(each.name == pod.name and not (each.ended or each.exit_of(container)) for each in pods)

        since, starts_line = options.since.timestamp() if options.since else 0, True
        with self._disk_errors(), suppress(FileNotFoundError):  # The log has just been replaced.
            job_dir = self._job_dir_of(pod)
            log = job_dir.log(pod.name, container)
            for chunk in logs.read(log, tail=options.tail, since=since, more_may_come=more_may_come):
                yield _stamped(chunk, starts_line=starts_line) if options.timestamps else chunk.text
                starts_line = chunk.text.endswith(b"\n")

    def attach(self, pod: Pod, container: str, command: Sequence[str]) -> int:
        job_dir = self._job_dir_of(pod)
        shell = job_dir.state().shells[pod.name]
        env = os.environ | {"PATH": search_path(job_dir.submission().caller)} | shell.env
        try:
            process = subprocess.Popen(command, cwd=shell.folder, env=env)
        except OSError as error:
            raise TorchrelayError(
                f"cannot start {command[0]!r} ({error.strerror}); check its name"
            ) from error
        while process.returncode is None:
            with suppress(KeyboardInterrupt):  # Ctrl-C reaches the command too, and is its own to answer.
                process.wait()
        return process.returncode if process.returncode >= 0 else 128 - process.returncode

    def agent_command(self, pod: Pod, role: Role, verb: str, *arguments: str) -> list[str]:
        job_dir = self._job_dir_of(pod)
        return [
            sys.executable,
            str(job_dir.agent / BUNDLE_FILE),
            verb,
            str(job_dir.scratch(pod.name)),
            *arguments,
        ]

    def ask_agent(self, pod: Pod, role: Role, verb: str, *arguments: str) -> bytes:
        done = subprocess.run(self.agent_command(pod, role, verb, *arguments), capture_output=True)
        if done.returncode:
            raise TorchrelayError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        return done.stdout

    def evict(self, pod: Pod) -> None:
        with self._locked():
            job_dir = self._job_dir_of(pod)
            submission = job_dir.submission()
            job_dir.write_submission(replace(submission, evicted=(*submission.evicted, pod.metadata.uid)))

    def past_jobs(self, namespace: str | None, name: str | None) -> list[Manifest]:
        with self._disk_errors():
            found = list(map(self._past_job, self._store.deleted(namespace, name)))
        return [each for each in found if each.get("apiVersion") in self._api_versions]

    def forget(self, manifest: Manifest) -> None:
        """Do nothing, as the record itself is what `past_jobs` reads."""

    def record(self, manifest: Manifest) -> str:
        return str(self._store.record(manifest))

    def output(self, manifest: Manifest) -> str:
        with suppress(DamagedJob) if "deletionTimestamp" in manifest["metadata"] else nullcontext():
            return self._submission_of(manifest).output
        return ""

    def output_for(self, job: Job) -> str:
        return choose_output(job, describe_caller(), self._store)

    def default_output(self, namespace: str, name: str) -> str:
        return str(self._store.output(namespace, name))

    def send_files(
        self,
        job: JobInfo,
        instance: Instance | None,
        path: str,
        notify: Callable[[str], None],
        write: Write,
        script: str = "",
    ) -> None:
        tar_stream.run_here(self._path_here(job, instance, path), notify, write, script)

    def write_files(
        self,
        job: JobInfo,
        instance: Instance | None,
        path: str,
        notify: Callable[[str], None],
        script: str,
        feed: Feed,
    ) -> bytes:
        path = path if path == self.record(job.manifest) else self._path_here(job, instance, path)
        return tar_stream.write_here(path, notify, script, feed())

    def events(self, job: JobInfo) -> list[SeenEvent]:
        source = f"{kubeflow.KIND.lower()}/{job.name}"
        return [
            SeenEvent(
                source=source,
                type=each.event.type,
                reason=each.event.reason,
                message=each.event.message,
                time=each.time,
            )
            for _, state in self._states(job.namespace, job.name)
            for each in state.events
        ]

    def tensorboards(self, namespace: str | None, job_name: str | None) -> dict[tuple[str, str], str]:
        return {
            (job_dir.namespace, job_dir.name): state.tensorboard_url
            for job_dir, state in self._states(namespace, job_name)
            if state.tensorboard_url and job_dir.has_processes()
        }

    def nodes(self) -> list[NodeInfo]:
        gpus = len(describe_caller().gpus)
        jobs = describe_all(self.jobs(None), self.pods(None, None)) if gpus else []
        users = tuple(
            GpuUser(name=each.name, namespace=job.namespace, status=each.status, gpus=each.gpus)
            for job in jobs
            for each in job.instances
            if each.gpus and not each.pod.ended
        )
        return [NodeInfo(name=socket.gethostname(), ip=LOOPBACK, total_gpus=gpus, users=users)]

    def user(self) -> str:
        try:
            return getpass.getuser()
        except (KeyError, OSError):
            return str(os.getuid())

    def gpu_wait(self, namespace: str, name: str) -> str:
        return "".join(state.gpu_wait for _, state in self._states(namespace, name))

    def full_disk(self) -> str:
        return str(self._store.home) if disk.is_full(self._store.home) else ""

    def close(self) -> None:
        while self._lifelines:
            os.close(self._lifelines.pop())

    def _remove(self, job_dir: JobDirectory) -> None:
        """Remove a job, and keep its record."""
        with suppress(JobNotFound, DamagedJob):
            submission = read_submission(job_dir)
            if keeps_record(registry.outline(submission.manifest)):
                kept = kept_of(_manifest_of(job_dir), datetime.now(timezone.utc))
                self._store.keep_deleted(replace(submission, manifest=kept, files={}))
        self._store.remove(job_dir)

    def _past_job(self, record: JobDirectory) -> Manifest:
        """Return a record's manifest. A damaged one gets a placeholder, so the others keep their names."""
        with suppress(DamagedJob, LookupError, TypeError):
            if self._store.record(manifest := record.submission().manifest) == record.path:
                return manifest
        broken = _placeholder(JobDirectory(record.path.parent), f"{record.path / 'job.json'} is damaged")
        stamp = datetime.fromtimestamp(record.path.stat().st_mtime, timezone.utc).isoformat()
        broken["metadata"] |= {
            "uid": record.path.name,
            "creationTimestamp": stamp,
            "deletionTimestamp": stamp,
        }
        return broken

    def _submission_of(self, manifest: Manifest) -> Submission:
        with self._disk_errors():
            if "deletionTimestamp" in manifest["metadata"]:
                return JobDirectory(self._store.record(manifest)).submission()
            return self._store.find(*identity(manifest)).submission()

    def _path_here(self, job: JobInfo, instance: Instance | None, path: str) -> str:
        submission = self._submission_of(job.manifest)
        shells = {} if job.deleted_as else self._store.find(job.namespace, job.name).state().shells
        shell = shells.get(instance.name if instance else job.chief_name)
        # The output's path on a cluster maps to its path on this machine.
        declared = declared_output(registry.outline(submission.manifest))
        if declared.startswith("/") and submission.output and is_within(path, declared):
            path = submission.output + path.removeprefix(posixpath.normpath(declared))
        return posixpath.join(shell.folder if shell else submission.caller.folder, path)

    def _job_dir_of(self, pod: Pod) -> JobDirectory:
        assert pod.metadata.controller
        return self._store.find(pod.metadata.namespace, pod.metadata.controller.name)

    def _states(self, namespace: str | None, name: str | None) -> list[tuple[JobDirectory, StoredState]]:
        found = []
        with self._disk_errors():
            for job_dir in self._store.job_dirs(namespace, name):
                with suppress(JobNotFound, DamagedJob):
                    found.append((job_dir, supervisors.current_state(job_dir)))
        return found

    def _open(self, namespace: str, name: str, *, expire: bool = True) -> JobDirectory:
        """Return the job's directory, after recording a dead supervisor and applying an expired TTL."""
        with self._disk_errors():
            job_dir = self._store.find(namespace, name)
            is_filtered = len(self._api_versions) < len(DIALECTS)
            if is_filtered and read_submission(job_dir).manifest["apiVersion"] not in self._api_versions:
                raise JobNotFound(namespace, name)
            supervisors.record_if_abandoned(job_dir, self._store)
            if expire and _has_expired(job_dir):
                with self._store.locked():
                    if _has_expired(job_dir):
                        self._remove(job_dir)
            return self._store.find(namespace, name)

    def _snapshot(
        self, namespace: str | None, name: str | None, read: Callable[[JobDirectory], Manifest]
    ) -> list[Manifest]:
        found = []
        with self._disk_errors():
            for job_dir in self._store.job_dirs(namespace, name):
                try:
                    found.append(read(job_dir))
                except JobNotFound:
                    continue
                except DamagedJob as error:
                    found.append(_placeholder(job_dir, str(error)))
        return found

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._disk_errors(), self._store.locked():
            yield

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if disk.is_no_space(error):
                raise TorchrelayError(
                    f"the disk of {self._store.home} is full ({error.strerror}); "
                    "free some space, or set TORCHRELAY_HOME to a directory on another disk"
                ) from error
            raise TorchrelayError(
                f"cannot use {error.filename or self._store.home} ({error.strerror}); "
                "fix it, or set TORCHRELAY_HOME to another directory"
            ) from error


def _manifest_of(job_dir: JobDirectory) -> Manifest:
    manifest, state = read_submission(job_dir).manifest, supervisors.current_state(job_dir)
    if state.gpu_wait and not (state.gpus or state.status.finished):  # As its supervisor plans it.
        manifest = merge_patch(manifest, {"metadata": {"annotations": {QUEUE_ANNOTATION: "true"}}})
    return manifest | {"status": registry.write_status(state.status)}


def _placeholder(job_dir: JobDirectory, problem: str) -> Manifest:
    """Return a manifest for a damaged job, so that it is listed and can be deleted."""
    condition = {"type": "Failed", "status": "True", "reason": BROKEN_REASON, "message": problem}
    return {
        "apiVersion": kubeflow.API_VERSION,
        "kind": kubeflow.KIND,
        "metadata": {"name": job_dir.name, "namespace": job_dir.namespace, "uid": str(job_dir.path)},
        "status": {"conditions": [condition]},
    }


def _has_expired(job_dir: JobDirectory) -> bool:
    status = job_dir.state().status
    if not status.finished or job_dir.has_processes():
        return False
    expiry = expires_at(replace(registry.to_job(read_submission(job_dir).manifest), status=status))
    return expiry is not None and expiry <= datetime.now(timezone.utc)


def _stamped(chunk: logs.LogChunk, *, starts_line: bool) -> bytes:
    stamp = format_stamp(datetime.fromtimestamp(chunk.time, timezone.utc))
    return stamp * starts_line + chunk.text[:-1].replace(b"\n", b"\n" + stamp) + chunk.text[-1:]
