"""`Dashboard`: what all views read, from the cache of jobs and from cached calls of the client."""

import shlex
from collections.abc import Callable, Mapping
from datetime import datetime, timezone
from functools import partial
from typing import NamedTuple

from torchrelay.client import Client, JobInfo
from torchrelay.client.backend import ClusterAccess
from torchrelay.client.info import describe_all
from torchrelay.client.kubernetes.errors import translated_errors
from torchrelay.client.records.deleted import find_deleted, list_deleted
from torchrelay.explain.diagnosis import Diagnosis
from torchrelay.explain.facts import Facts
from torchrelay.explain.why import explain
from torchrelay.model.errors import JobNotFound, NotFound, TorchrelayError
from torchrelay.model.validation import is_label_value
from torchrelay.ui.job_cache import CachedJob, JobCache
from torchrelay.ui.queries import FOREVER, WAIT_SECONDS, QueryCache, Result, collect_note

Parameters = Mapping[str, str]
"""Those of a request's path and query."""
CommandFlags = Callable[[tuple[str, ...], str], tuple[str, ...]]
"""Adds the flags to a command that make it reach the same backend, and a namespace if one is given."""

_PROBE_SECONDS = 3


class Page(NamedTuple):
    template: str
    values: dict[str, object]


class Loading(Exception):
    """The page cannot be shown until the jobs have been read."""


def whole_number(parameters: Parameters, name: str) -> int | None:
    """Return a parameter as a number, or None if it is missing or empty."""
    text = parameters.get(name, "")
    if text and not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise TorchrelayError(f"{name} is {text!r}; give a whole number, such as 2")
    return int(text) if text else None


class Dashboard:
    """The client's `notify` must be `collect_note`, or pages lack its notes."""

    def __init__(self, client: Client, *, all_namespaces: bool, add_flags: CommandFlags) -> None:
        self.client = client
        self.namespace = None if all_namespaces else client.namespace
        self.cache = JobCache(client.backend, self.namespace)
        self.queries = QueryCache(workers=8)
        self._add_flags = add_flags
        # Neither long searches nor a page of jobs in trouble may hold up the other views.
        self.searches = QueryCache(workers=2)
        self._row_queries = QueryCache(workers=2)

    @property
    def place(self) -> str:
        backend = self.client.backend
        return backend.api.config.server if isinstance(backend, ClusterAccess) else "this machine"

    def command(self, *words: str, namespace: str = "") -> str:
        """Return a command as it can be pasted into a shell."""
        return shlex.join(self._add_flags(words, namespace))

    def job_command(self, job: CachedJob, verb: str, *flags: str) -> str:
        return self.command("torchrelay", verb, job.name, *flags, namespace=job.namespace)

    def connection_error(self) -> str:
        """Return why the jobs may be out of date. A watch retries in silence, so the server is probed too."""
        if self.cache.error or not isinstance(backend := self.client.backend, ClusterAccess):
            return self.cache.error

        def probe() -> None:
            with translated_errors():
                backend.api.request("GET", "/version", timeout=_PROBE_SECONDS)

        return self.queries.get("probe", probe, max_age=_PROBE_SECONDS, wait=0).error

    def jobs(self) -> list[CachedJob]:
        self._require_jobs()
        return self.cache.all()

    def deleted_jobs(self) -> Result[list[CachedJob]]:
        def read() -> list[CachedJob]:
            found = list_deleted(
                self.client.backend, self.namespace, None, lambda: [job.manifest for job in self.cache.all()]
            )
            return [CachedJob(job.manifest, job.deleted_as) for job in found]

        return self.queries.get("deleted", read, max_age=10, version=self.cache.generation, wait=0.2)

    def job(self, parameters: Parameters) -> CachedJob:
        """Return the live or deleted job that a request's path names."""
        namespace, name = parameters["namespace"], parameters["name"]
        if self.namespace not in (None, namespace):
            raise NotFound(f"this dashboard shows namespace {self.namespace}; start it with -A for all")
        self._require_jobs()
        if job := self.cache.find(namespace, name):
            return job

        def read() -> JobInfo | None:
            live = self.cache.find(namespace, name.partition("~")[0])
            manifest = live.manifest if live else None
            return find_deleted(self.client.backend, namespace, name, manifest, collect_note, waits=False)

        version = self.cache.generation
        found = self.queries.get(("deleted", namespace, name), read, max_age=60, version=version)
        if found.value:
            return CachedJob(found.value.manifest, found.value.deleted_as)
        if found.is_loading:
            raise Loading
        raise TorchrelayError(found.error) if found.error else JobNotFound(namespace, name)

    def with_pods(self, job: CachedJob) -> tuple[JobInfo, str]:
        """Return the job with its pods, and why they could not be read, if so."""
        if job.deleted_as or not is_label_value(job.name):
            return job.info, ""
        read = partial(self.client.backend.pods, job.namespace, job.name)
        pods = self.queries.get(("pods", job.uid), read, max_age=3, version=_version(job))
        return describe_all([job.manifest], pods.value or [])[0], pods.error

    def diagnosis(self, job: CachedJob, *, for_list: bool = False) -> Result[Diagnosis]:
        """Return `why`'s answer. In a list, a job that seems well is judged by its status alone."""
        if job.deleted_as or (for_list and job.info.seems_well):
            facts = Facts(job=job.model, now=datetime.now(timezone.utc), local=self.client.is_local)
            return Result(explain(facts))
        queries, max_age, wait = (self._row_queries, 15, 0.0) if for_list else (self.queries, 4, WAIT_SECONDS)
        return queries.get(
            ("why", job.uid),
            partial(self.client.why, job.name, namespace=job.namespace),
            max_age=FOREVER if job.status.finished else max_age,
            version=_version(job),
            wait=wait,
        )

    def _require_jobs(self) -> None:
        if not self.cache.answered.wait(WAIT_SECONDS):
            raise Loading
        if not self.cache.has_synced:
            raise TorchrelayError(self.cache.error)


def _version(job: CachedJob) -> tuple[object, ...]:
    """Return what changes when a job's condition does, but not with each step."""
    info, progress = job.info, job.info.progress
    slowness = progress and progress.slowness
    return (
        info.state,
        info.seems_well,
        job.manifest["metadata"].get("generation"),
        job.status.supervision_state.attempt,
        slowness and (slowness.kind, slowness.rank),
    )
