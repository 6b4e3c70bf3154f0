"""Collect the facts that `why` needs. The number of requests does not grow with the job's size."""

import math
from contextlib import suppress
from datetime import datetime, timezone
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import replace

from torchrelay import plan
from torchrelay.client.backend import Backend, ClusterAccess, LocalControl, LogOptions
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.kubernetes.diagnostics import (
    DEFAULT_OPERATOR_NAMESPACE,
    ClusterDiagnostics,
    operator_namespace,
)
from torchrelay.client.logs.lines import parse_fragments, parse_stamp, since_attempt
from torchrelay.client.stacks import read_stacks
from torchrelay.dialects import registry
from torchrelay.explain import pod_selection
from torchrelay.explain.causes.control import is_unseen
from torchrelay.explain.causes.progress import is_moving, is_stalled
from torchrelay.explain.diagnosis import Diagnosis
from torchrelay.explain.facts import Facts, LogTail, ObservedProgress, ObservedStack
from torchrelay.explain.failure import failure_of
from torchrelay.explain.why import explain
from torchrelay.model import kueue
from torchrelay.model import pod as phases
from torchrelay.model.errors import InvalidJob, TorchrelayError
from torchrelay.model.pod import Pod
from torchrelay.model.status import FAILED
from torchrelay.plan.supervised.hangs import find_culprit
from torchrelay.protocol.failures import is_secondary_failure
from torchrelay.protocol.messages import RankExit

_LOG_LINES = 100
_LOG_BYTES = 32_000
_OTHER_LOGS = 3
_PODS_ASKED = 32


def diagnose(backend: Backend, info: JobInfo) -> Diagnosis:
    return explain(_FactCollector(backend, info).run())


class _FactCollector:
    def __init__(self, backend: Backend, info: JobInfo) -> None:
        self._backend = backend
        self._info = info
        self._facts = _first_facts(info, local=not isinstance(backend, ClusterAccess))
        self._cluster = (
            ClusterDiagnostics(backend.api, self._facts.job) if isinstance(backend, ClusterAccess) else None
        )
        self._unread = self._cluster.unread if self._cluster else []

    def run(self) -> Facts:
        job = self._facts.job
        if isinstance(self._backend, LocalControl):
            self._update(
                full_disk=self._backend.full_disk(), gpu_wait=self._backend.gpu_wait(job.namespace, job.name)
            )
        if job.status.holds(FAILED):
            self._examine_failure()
        elif not (job.status.finished or self._facts.invalid):
            self._examine_unfinished()
        return replace(self._facts, unread=tuple(self._unread), now=datetime.now(timezone.utc))

    def _update(self, **fields: Any) -> None:
        self._facts = replace(self._facts, **fields)

    def _examine_failure(self) -> None:
        facts = self._facts
        cause, failed = facts.state.last_cause, pod_selection.failed_pods(facts.pods)
        if cause:  # Status has the ranks' last words, and the other pods were merely told to end.
            failed = [pod for pod in failed if pod.name == cause.pod and not cause.attempt]
        failure = failure_of(facts.job.status)
        if failure.pod and not any(pod.name == failure.pod for pod in failed):
            failed = []
        self._inspect_pods(sorted(failed, key=lambda pod: pod.name != failure.pod))
        if self._cluster and not failure.is_last_cause:
            self._update(job_events=self._cluster.events(facts.job.metadata.uid))

    def _examine_unfinished(self) -> None:
        facts, cluster = self._facts, self._cluster
        job = facts.job
        if job.suspended:
            if cluster and not job.queued:
                self._update(workload=cluster.workload(expected=kueue.is_submitted(job)))
            return
        if not job.supervised and any(map(pod_selection.has_failed, facts.pods)):
            self._update(is_about_to_fail=plan.will_fail(job, (*facts.pods, *facts.leaving), facts.now))
        if facts.live_attempt:
            self._ask_agents()
        candidates = pod_selection.suspects(facts.pods)
        if (straggler := self._facts.straggler) and (
            own := [pod for pod in facts.pods if pod.name == straggler.pod]
        ):
            candidates = own
        self._inspect_pods(candidates, with_log=not is_moving(self._facts))
        if cluster:
            self._ask_cluster(cluster)

    def _ask_cluster(self, cluster: ClusterDiagnostics) -> None:
        facts = self._facts
        job, pod = facts.job, facts.suspect
        if is_unseen(job):
            lease = cluster.lease(job.namespace, DEFAULT_OPERATOR_NAMESPACE)
            self._update(lease=lease, job_events=cluster.events(job.metadata.uid))
            return
        if home := operator_namespace(facts.suspect_manifest):
            self._update(lease=cluster.lease(home))
        is_unplaced, lacks_pods = (
            pod is not None and pod_selection.is_unplaced(pod),
            bool(facts.lacking_roles),
        )
        if lacks_pods or job.supervised:
            self._update(job_events=cluster.events(job.metadata.uid))
        if lacks_pods:
            self._update(quotas=cluster.quotas())
        if lacks_pods or is_unplaced:
            self._update(gangs=cluster.gangs())
        if pod and pod.phase == phases.PENDING:
            nodes = (
                cluster.nodes(facts.spec.get("nodeSelector", {}))
                if is_unplaced
                else cluster.node(pod.spec.node_name)
            )
            self._update(nodes=nodes, pod_events=cluster.events(pod.metadata.uid))

    def _inspect_pods(self, candidates: list[Pod], *, with_log: bool = True) -> None:
        """Read the log and manifest of the first pod whose failure was not caused by a peer's."""
        if not candidates:
            return
        first = pod, log = candidates[0], self._log(candidates[0]) if with_log else LogTail()
        failed = [each for each in candidates[1:] if pod_selection.has_failed(each)]
        others = [each for each in failed if not pod_selection.was_terminated(each)][:_OTHER_LOGS]
        while others and _is_secondary_failure(log):
            pod = others.pop(0)
            log = self._log(pod)
        pod, log = first if _is_secondary_failure(log) else (pod, log)
        self._update(suspect=pod, log=log, suspect_manifest=self._cluster.pod(pod) if self._cluster else {})

    def _log(self, pod: Pod) -> LogTail:
        container = pod_selection.container_to_read(pod)
        if container is None or pod.is_cut_off:
            return LogTail()
        output = self._cluster.log(pod, container.name, _LOG_LINES) if self._cluster else b""
        if self._cluster is None:
            with suppress(TorchrelayError):
                options = LogOptions(tail=_LOG_LINES, timestamps=True)
                output = b"".join(self._backend.read_log(pod, container.name, options))
        attempt = self._facts.live_attempt
        output = since_attempt(output[-_LOG_BYTES:], attempt.number if attempt else 0)
        fragments = [*chain.from_iterable(parse_fragments([output], stamped=True, has_markers=False))]
        text = b"".join(each.text for each in fragments).decode(errors="replace")
        # A progress bar's line keeps the time of its start, however long it is redrawn.
        is_redrawn = "\r" in text.rstrip().rpartition("\n")[2]
        stamps = [] if is_redrawn else [each.stamp for each in fragments if each.stamp]
        written_at = None
        with suppress(IndexError, msgspec.ValidationError):
            written_at = parse_stamp(stamps[-1]).replace(microsecond=0)
        return LogTail(container=container.name, text=text, written_at=written_at)

    def _ask_agents(self) -> None:
        job, attempt = self._facts.job, self._facts.live_attempt
        keys = tuple(attempt.ranks_by_member) if attempt else ()
        members = [
            each
            for each in self._info.instances
            if each.trains and each.is_running and each.pod.metadata.uid.startswith(keys)
            if not each.pod.is_cut_off
        ]
        if not members:
            return
        role = job.role_of(members[0].replica)
        try:
            answer = self._backend.ask_agent(members[0].pod, role, "pulse")
            self._update(ranks=msgspec.json.decode(answer, type=tuple[ObservedProgress, ...]))
        except (TorchrelayError, msgspec.DecodeError):
            self._unread.append("the live step")
        if is_stalled(self._facts):
            self._locate_ranks(members)

    def _locate_ranks(self, members: list[Instance]) -> None:
        """Collect the ranks' stacks, and find the rank that holds up the others."""
        answers = []
        with suppress(TorchrelayError):  # The attempt may have ended meanwhile.
            answers = read_stacks(
                self._backend, self._info, members[:: math.ceil(len(members) / _PODS_ASKED)]
            )
        positions = {
            each.rank: ObservedStack(each.rank, each.pod, each.node, each.frames, each.problem)
            for each in answers
            if each.rank is not None
        }
        straggler = find_culprit([each.as_stack() for each in answers if each.rank is not None])
        if straggler and straggler.in_flight and len(members) > _PODS_ASKED:
            straggler = None  # It may be waiting for a rank that was not asked.
        self._update(
            stacks=tuple(positions.values()), straggler=positions[straggler.rank] if straggler else None
        )
        if not positions:
            self._unread.append("stacks")


def _first_facts(info: JobInfo, *, local: bool) -> Facts:
    manifest, invalid = info.manifest, ""
    try:
        job = registry.to_job(manifest)
    except InvalidJob as error:
        job, invalid = registry.outline(manifest), str(error)
    return Facts(
        job=job,
        now=datetime.now(timezone.utc),
        pods=tuple(each.pod for each in info.instances if not each.pod.metadata.deleting),
        leaving=tuple(each.pod for each in info.instances if each.pod.metadata.deleting),
        local=local,
        invalid=invalid,
        manager=registry.dialect_of(manifest).other_manager(manifest),
    )


def _is_secondary_failure(log: LogTail) -> bool:
    return is_secondary_failure(RankExit(rank=0, exit_code=1, traceback=log.text[-2000:]))
