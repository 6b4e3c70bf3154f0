"""The job that a drill injects faults into: the one that `run` would create, isolated from any real one.

No operation on it acts on another job of the same name.
"""

import math
import queue
import shutil
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from torchrelay.client import Client
from torchrelay.client.info import Instance
from torchrelay.dialects.registry import read_status, to_job
from torchrelay.drill.journal import Journal
from torchrelay.drill.trials import HANG_SECONDS, PLANNED_FAULTS
from torchrelay.explain.diagnosis import HEALTHY
from torchrelay.jobspec.builder import BuiltJob
from torchrelay.jobspec.options import OutputLocation
from torchrelay.model.errors import JobNotFound, NotFound, TorchrelayError
from torchrelay.model.job import is_within
from torchrelay.model.meta import Manifest
from torchrelay.model.options import PREFIX
from torchrelay.model.supervision import Attempt, Cause
from torchrelay.model.validation import as_job_name, with_random_suffix
from torchrelay.plan.builder import pod_key
from torchrelay.protocol.drill_markers import PLANNED, SUDDEN, UNDISTURBED
from torchrelay.protocol.variables import (
    DRILL_VARIABLE,
    FRESH_VARIABLE,
    OUTPUT_VARIABLE,
    RESUME_FROM_VARIABLE,
    SAFEGUARD_VARIABLE,
)

HANG_ANNOTATION = f"{PREFIX}hang-after"

_STEM_CHARACTERS = 30
_WAITS_PER_FAULT = 4
_TTL_SECONDS = 600
_LONGEST_SECONDS = 30 * 86400

_ENDING_SECONDS = 30
_HEARTBEATS_SECONDS = 5


def for_drill(
    job: BuiltJob,
    faults: Sequence[str],
    *,
    stem: str,
    timeout: float,
    keep: bool,
    overwrite: bool,
    inherited_output: str,
) -> BuiltJob:
    """Return the job with a new name and output.

    Its deadline and TTL clean up after a drill that is killed.
    """
    given = replace(job.args, hold=0)
    stem = as_job_name(stem or given.name.rpartition("-")[0])[:_STEM_CHARACTERS].rstrip("-")
    name = with_random_suffix(f"{stem}-drill-")
    first_fault = UNDISTURBED if not faults else PLANNED if faults[0] in PLANNED_FAULTS else SUDDEN
    # The last two would let it take over another job's directory. Empty, they override what it inherits.
    own = {DRILL_VARIABLE: first_fault, FRESH_VARIABLE: "", RESUME_FROM_VARIABLE: ""}
    env = [each for each in given.env if each[0] not in (*own, SAFEGUARD_VARIABLE, OUTPUT_VARIABLE)]
    env += own.items()
    if not overwrite:
        env.append((SAFEGUARD_VARIABLE, f"{time.time():.3f}"))
    if not given.output and (output := dict(given.env).get(OUTPUT_VARIABLE) or inherited_output):
        env.append((OUTPUT_VARIABLE, OutputLocation("", output).of(name)))
    return BuiltJob(
        replace(
            given,
            name=name,
            env=env,
            annotation=[each for each in given.annotation if each[0] != HANG_ANNOTATION],
            hang_after="",
            retry=len(faults),
            running_timeout=math.ceil(min(timeout * _WAITS_PER_FAULT * (len(faults) + 1), _LONGEST_SECONDS)),
            ttl_after_finished=0 if keep else _TTL_SECONDS,
            clean_task_policy="None",
        )
    )


class DrillTarget:
    def __init__(self, client: Client, manifest: Manifest) -> None:
        self.job = to_job(manifest)
        self.name = self.job.name
        self.journal = Journal()
        self.log_ended = False
        self._client = client
        self._uid = self.job.metadata.uid
        self._lines: queue.SimpleQueue[tuple[str, bytes] | TorchrelayError | None] = queue.SimpleQueue()
        self._frozen: Attempt | None = None
        self._output = client.backend.output(manifest)
        threading.Thread(target=self._follow, daemon=True).start()

    @property
    def attempt(self) -> Attempt | None:
        state = self.job.status.supervision
        return state.attempt if state else None

    def tier_of(self, attempt: int) -> str:
        """Return where an attempt resumed from, or nothing until the history has its first steps."""
        history = self.job.status.supervision_state.history
        for record in (each for each in (history.attempts if history else ()) if each.number == attempt):
            if record.last_step is not None or record.optimizer_steps:
                return "memory" if record.from_snapshot else "storage"
        return ""

    @property
    def last_cause(self) -> Cause | None:
        state = self.job.status.supervision
        return state.last_cause if state else None

    @property
    def saves_in_output(self) -> bool:
        """Whether its checkpoints are known to lie in its own output, where no other job finds them."""
        state, save = self.job.status.supervision, self.journal.save
        if save and save.place:
            return not save.is_outside_output
        output = self._output.removeprefix("file://")
        return bool(state and output and is_within(state.saved_place, output))

    def refresh(self) -> None:
        self.job = to_job(self._manifest())
        while not self._lines.empty():
            arrival = self._lines.get()
            if isinstance(arrival, TorchrelayError):
                raise arrival
            if arrival is None:
                self.log_ended = True
            else:
                self.journal.read(arrival[0].removeprefix(f"{self.name}-"), arrival[1])

    def obstacle(self) -> str:
        """Return the summary of `why`, or an empty string if the job is training."""
        answer = self._client.why(self.name)
        return "" if answer.verdict == HEALTHY else answer.summary

    def kill(self, attempt: Attempt) -> None:
        self._signal(attempt, "SIGKILL")

    def freeze(self, attempt: Attempt) -> None:
        self._frozen = attempt
        self._signal(attempt, "SIGSTOP")
        self._set_hang_after(f"{HANG_SECONDS}s")

    def end_freeze(self) -> None:
        """Turn hang detection off, and continue the rank if it is still frozen."""
        if attempt := self._frozen:
            self._frozen = None
            self._set_hang_after(None)
            if self.attempt and self.attempt.number == attempt.number and not self.attempt.stopped_at:
                with suppress(TorchrelayError):
                    self._signal(attempt, "SIGCONT")

    def is_in_phase(self, attempt: Attempt) -> bool:
        """Return whether a rank of the first or the last pod is in a declared phase."""
        pods = self._members(attempt)
        with suppress(TorchrelayError):
            answers = (self._ask(each, "pulse") for each in {0: pods[0], len(pods) - 1: pods[-1]}.values())
            return any(pulse["phase"] for answer in answers for pulse in msgspec.json.decode(answer))
        return False

    def evict(self, attempt: Attempt) -> None:
        """Evict rank 0's pod, so that a checkpoint on its own disk is lost."""
        self._client.backend.evict(self._members(attempt)[0].pod)

    def resize(self, size: int) -> None:
        self._manifest()
        self._client.scale(self.name, size)

    def stop(self) -> None:
        """End the job by its deadline, so that it holds no hardware. Suspending it would delete its logs."""
        self.end_freeze()
        if to_job(self._manifest()).status.finished:
            return
        self._let_history_catch_up()
        deadline = {"activeDeadlineSeconds": max(1, int(self._client.get(self.name).duration))}
        self._client.patch(self.name, {"spec": {"runPolicy": deadline}})
        with suppress(TimeoutError):
            self._client.wait(self.name, timeout=_ENDING_SECONDS)

    def remove(self) -> str:
        """Delete the job, and return where its output stays.

        Only a directory on this machine is removed with it.
        """
        with suppress(TorchrelayError):
            self.end_freeze()
        output = self._client.backend.output(self._manifest())
        if self._client.is_local:
            self._client.stop(self.name, "its drill is over", at_once=True)
        self._client.backend.delete(self.job.namespace, self.name, self._uid)
        if self._client.is_local and "://" not in output and Path(output).name == self.name:
            shutil.rmtree(output, ignore_errors=True)
            return ""
        return output

    def _let_history_catch_up(self) -> None:
        """Wait until the history shows the attempt's first step, which takes until the next heartbeat."""
        if not (self.attempt and self.journal.count(self.attempt.number)):
            return
        with closing(self._client.watch(self.name, timeout=_HEARTBEATS_SECONDS)) as versions:
            for state in (read_status(each).supervision for each in versions):
                if state and state.history and state.history.activity == "training":
                    return

    def _manifest(self) -> Manifest:
        with suppress(JobNotFound):
            manifest = self._client.manifest(self.name)
            if manifest["metadata"]["uid"] == self._uid:
                return manifest
        raise NotFound(f"job {self.name} was deleted during its drill; run the drill again")

    def _members(self, attempt: Attempt) -> list[Instance]:
        """Return the attempt's pods in rank order."""
        by_key = {pod_key(each.pod): each for each in self._client.get(self.name).instances}
        if not by_key.keys() >= attempt.ranks_by_member.keys():
            raise NotFound(f"a pod of attempt {attempt.number} has gone")
        return [by_key[key] for key in attempt.ranks_by_member]

    def _signal(self, attempt: Attempt, name: str) -> None:
        self._ask(self._members(attempt)[-1], "strike", str(attempt.number), name)

    def _ask(self, instance: Instance, verb: str, *arguments: str) -> bytes:
        return self._client.backend.ask_agent(instance.pod, self.job.chief.role, verb, *arguments)

    def _set_hang_after(self, text: str | None) -> None:
        self._manifest()
        self._client.patch(self.name, {"metadata": {"annotations": {HANG_ANNOTATION: text}}})

    def _follow(self) -> None:
        try:
            with suppress(NotFound):
                for arrival in self._client.follow_all(self.name):
                    self._lines.put(arrival)
        except TorchrelayError as error:
            self._lines.put(error)
        self._lines.put(None)
