"""Keep a copy of all jobs, which one watch updates for every open page."""

import threading
import time
from datetime import datetime, timezone
from functools import cached_property
from itertools import takewhile

from msgspec.structs import replace

from torchrelay.client.backend import Backend, identity
from torchrelay.client.info import JobInfo, describe_all
from torchrelay.dialects.registry import outline, read_status, to_job
from torchrelay.explain.history_view import JobHistory, history_of
from torchrelay.model.errors import InvalidJob, TorchrelayError
from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest
from torchrelay.model.status import JobStatus

_RETRY_SECONDS = 2


class CachedJob:
    """One version of a live or deleted job. It is parsed only as far as a page needs it."""

    def __init__(self, manifest: Manifest, deleted_as: str = "") -> None:
        self.manifest = manifest
        self.deleted_as = deleted_as
        self.namespace, name = identity(manifest)
        self.name = deleted_as or name
        """The name that commands find it by."""
        self.uid: str = manifest["metadata"]["uid"]
        self._history: JobHistory | None = None

    @cached_property
    def status(self) -> JobStatus:
        return read_status(self.manifest)

    @cached_property
    def info(self) -> JobInfo:
        """Without its pods."""
        return replace(describe_all([self.manifest], [])[0], deleted_as=self.deleted_as)

    @property
    def history(self) -> JobHistory:
        """Up to now. A finished job's no longer changes."""
        if self._history is None or not self.status.finished:
            self._history = history_of(self._outline, datetime.now(timezone.utc))
        return self._history

    @cached_property
    def model(self) -> Job:
        """With its policies, unless its spec is invalid."""
        try:
            return to_job(self.manifest)
        except InvalidJob:
            return self._outline

    @cached_property
    def _outline(self) -> Job:
        return outline(self.manifest, for_listing=True)


class JobCache:
    """The jobs of a namespace, or of all. If the watch fails, they stay as they were and it is retried."""

    def __init__(self, backend: Backend, namespace: str | None) -> None:
        self.error = ""
        self.has_synced = False
        self.answered = threading.Event()
        """Set once the first list has come, or has failed."""
        self.generation = 0
        """Grows whenever a job comes or goes."""
        self._backend = backend
        self._namespace = namespace
        self._jobs: dict[str, CachedJob] = {}

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def all(self) -> list[CachedJob]:
        return list(self._jobs.values())

    def find(self, namespace: str, name: str) -> CachedJob | None:
        return next((job for job in self.all() if (job.name, job.namespace) == (name, namespace)), None)

    def _run(self) -> None:
        while True:
            try:
                self._watch()
            except TorchrelayError as error:
                self.error = str(error)
                self.answered.set()
            except Exception:
                self.error = "the watch has crashed; start 'torchrelay ui' again, and report its traceback"
                self.answered.set()
                raise
            time.sleep(_RETRY_SECONDS)

    def _watch(self) -> None:
        changes = self._backend.watch(self._namespace, None, None)
        listed = (CachedJob(each) for _, each in takewhile(lambda change: change[0] != "SYNCED", changes))
        self._jobs = {job.uid: job for job in listed}
        self.error, self.has_synced = "", True
        self.generation += 1
        self.answered.set()
        for change, manifest in changes:
            job = CachedJob(manifest)
            if change == "DELETED":
                self._jobs.pop(job.uid, None)
            else:
                self._jobs[job.uid] = job
            self.generation += change != "MODIFIED"
