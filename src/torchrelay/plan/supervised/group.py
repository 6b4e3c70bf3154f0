"""A supervised job's pods, their agents and its current attempt, as the policies see them."""

from datetime import datetime, timedelta
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from torchrelay.model.history import History
from torchrelay.model.pod import Pod
from torchrelay.model.supervision import Attempt, Supervision
from torchrelay.model.units import parse_indexes
from torchrelay.plan.builder import KEY_LENGTH, PlanBuilder, pod_key
from torchrelay.protocol import failures
from torchrelay.protocol.messages import LastReport, RankExit, Report

_SILENT_NODE = timedelta(seconds=30)
"""Three missed renewals of a node's Lease. Kubernetes itself waits 40 to 50 s."""
_LEAST_SILENCE = timedelta(seconds=3)
"""An agent that its peers cannot reach either is lost after a fifth of `--lost-after`, but no sooner."""


class Phase(Enum):
    """How far the job's current attempt has come. It is derived from the status, and not stored.

    ASSEMBLING -> RUNNING -> (HANDOVER ->) STOPPING -> ASSEMBLING. An attempt succeeds only before it stops.
    """

    ASSEMBLING = auto()
    """No attempt is live. The next starts when enough pods are ready."""
    RUNNING = auto()
    HANDOVER = auto()
    """A member is leaving, and the ranks train on until its replacement is ready."""
    STOPPING = auto()
    """The ranks have been told to stop. The attempt ends when every member is idle, gone or silent."""


class Member(NamedTuple):
    """A pod's part in an attempt."""

    ranks: range
    pod: Pod | None
    contact: LastReport | None
    report: Report | None
    """Its agent's last report, if that is about this attempt."""
    had_succeeded: bool
    """Whether the status records its success, which outlasts its pod."""
    is_released: bool
    last_contact: LastReport | None
    """Its agent's last report about this attempt, even if its pod has gone since."""

    @property
    def endings(self) -> list[RankExit]:
        given = self.report.endings if self.report else []
        return given and [failures.classified(each) for each in given if each.rank in self.ranks]

    @property
    def paused_ranks(self) -> list[int]:
        return [rank for rank in self.report.paused_ranks if rank in self.ranks] if self.report else []

    @property
    def is_idle(self) -> bool:
        return self.had_succeeded or (self.report is not None and not self.report.running)

    @property
    def has_ranks(self) -> bool:
        """Whether some of its ranks may still run."""
        return not (self.is_idle or (self.report and self.report.is_copying_results and self.report.endings))

    @property
    def has_succeeded(self) -> bool:
        """Whether all of its ranks exited 0 without being told to stop. Lightning exits 0 when told to."""
        if not self.report or self.report.running or self.report.stopped:
            return self.had_succeeded
        return len({each.rank for each in self.endings if each.exit_code == 0}) == len(self.ranks)


class Group:
    """A supervised job's pods, agents and current attempt, within one plan."""

    def __init__(self, builder: PlanBuilder) -> None:
        self.builder = builder
        self.job = builder.job
        self.options = builder.job.options
        self.now = builder.now
        self.pods = builder.observed.pods
        self._listening_since = builder.observed.listening_since or builder.now
        self._lost_after = timedelta(seconds=self.options.lost_after)
        self._members: tuple[int, list[Member]] = (0, [])

    @property
    def state(self) -> Supervision:
        return self.builder.status.supervision_state

    @property
    def live_attempt(self) -> Attempt | None:
        attempt = self.state.attempt
        return attempt if attempt and not attempt.ended_at else None

    @property
    def phase(self) -> Phase:
        attempt = self.live_attempt
        if attempt is None:
            return Phase.ASSEMBLING
        if attempt.stopped_at:
            return Phase.STOPPING
        return Phase.HANDOVER if attempt.handover_until else Phase.RUNNING

    @property
    def is_training(self) -> bool:
        """Whether an attempt is live and has not been told to stop."""
        return self.phase in (Phase.RUNNING, Phase.HANDOVER)

    @property
    def members(self) -> list[Member]:
        """The members of the newest attempt, in rank order."""
        attempt = self.state.attempt
        if attempt and self._members[0] != attempt.number:
            self._members = attempt.number, self._find_members(attempt)
        return self._members[1]

    @property
    def exits(self) -> list[RankExit]:
        """The exits of all ranks that have ended."""
        return [ending for member in self.members for ending in member.endings]

    @property
    def last_contacts(self) -> list[LastReport]:
        """Each member's last report about the attempt, even if its pod has gone since."""
        return [member.last_contact for member in self.members if member.last_contact]

    @property
    def history(self) -> History:
        assert self.state.history
        return self.state.history

    @property
    def heartbeat_seconds(self) -> float:
        return min(1, self.options.lost_after / 5)

    def update(self, **fields: Any) -> None:
        self.builder.update_status(supervision=replace(self.state, **fields))

    def update_attempt(self, **fields: Any) -> None:
        assert self.state.attempt
        self.update(attempt=replace(self.state.attempt, **fields))

    def contact(self, pod: Pod) -> LastReport | None:
        return self.builder.observed.agents.get(pod.metadata.uid)

    def deadline(self, seconds: float, since: datetime | None) -> datetime:
        """Return the end of a timeout. Only time in which this coordinator was listening counts."""
        start = max(since, self._listening_since) if since else self._listening_since
        return start + timedelta(seconds=seconds)

    def last_heard(self, pod: Pod) -> datetime:
        """Return when the pod's agent last spoke, or else since when it could have been heard."""
        contact = self.contact(pod)
        return max(contact.heard_at, self._listening_since) if contact else self._listening_since

    def is_silent(self, pod: Pod) -> bool:
        """Return whether the pod's agent counts as lost."""
        return self.builder.has_passed(self._silent_at(pod))

    def is_unreachable(self, pod: Pod) -> bool:
        """Return whether a peer has failed to reach the pod's node, since the pod's agent last spoke."""
        reported_at = self._unreachable_nodes.get(pod.spec.node_name)
        return bool(reported_at and self.contact(pod) and reported_at > self.last_heard(pod))

    def requeue_at_pod_deadlines(self) -> None:
        """Plan again when an agent would count as lost, or a deleted pod's grace period ends."""
        for pod in self.pods:
            self.builder.requeue_at(self._silent_at(pod))
            self.builder.requeue_at(pod.metadata.deletion_timestamp)

    def _silent_at(self, pod: Pod) -> datetime | None:
        """Return when the pod's agent counts as lost. In a partition, its node must be silent too."""
        since, state = self.last_heard(pod), self.state
        if self.is_unreachable(pod):
            return since + min(self._lost_after, max(self._lost_after / 5, _LEAST_SILENCE))
        if (state.cut_off_since or state.reconnected_at) and not pod.is_cut_off:
            if state.cut_off_since:
                heartbeat = self.builder.observed.nodes.heartbeats.get(pod.spec.node_name)
                return heartbeat and max(since + self._lost_after, max(since, heartbeat) + _SILENT_NODE)
            since = max(since, state.reconnected_at or since)
        return since + self._lost_after

    @cached_property
    def _unreachable_nodes(self) -> dict[str, datetime]:
        """When each node was last reported as out of reach, by a member of the attempt that was live.

        A pod that has ended answers no probes either, so its node is left out.
        """
        stored = self.job.status.supervision_state.attempt
        has_reports = any(each.report.unreachable_nodes for each in self.builder.observed.agents.values())
        members = self._find_members(stored) if has_reports and stored and not stored.ended_at else []
        ended = {each.pod.spec.node_name for each in members if each.pod and each.pod.ended}
        reports = sorted(
            (contact.heard_at, node)
            for each in members
            if (contact := each.contact) and each.report
            for node in each.report.unreachable_nodes
        )
        return {node: heard_at for heard_at, node in reports if node not in ended}

    def _find_members(self, attempt: Attempt) -> list[Member]:
        pods = {pod_key(pod): pod for pod in self.pods}
        departed = {uid[:KEY_LENGTH]: contact for uid, contact in self.builder.observed.departed.items()}
        members, first = [], 0
        succeeded, released = parse_indexes(attempt.succeeded), parse_indexes(attempt.released)
        for index, (key, count) in enumerate(attempt.ranks_by_member.items()):
            pod = pods.get(key)
            contact = self.contact(pod) if pod else None
            heard = contact or departed.get(key)
            last_contact = heard if heard and heard.report.attempt == attempt.number else None
            report = contact.report if contact and last_contact else None
            ranks = range(first, first + count)
            members.append(
                Member(ranks, pod, contact, report, index in succeeded, index in released, last_contact)
            )
            first += count
        return members
