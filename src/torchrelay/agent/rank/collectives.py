"""Report this process's collectives to the agent: their timeout, their counts and the flight recorder.

A rank that hangs is inside C++ and runs no signal handler, so a thread answers. It sleeps on a pipe, and
exists only once there is a process group. torch has no public API for this, so whatever fails is left out.
"""

from __future__ import annotations

import _thread
import json
import os
import signal
import sys
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, Callable

from torchrelay.agent.rank import RankDirectory
from torchrelay.protocol.shared_progress import SharedProgress

_NCCL_RECORDER, _GLOO_RECORDER = "_dump_nccl_trace", "_dump_fr_trace"
_REQUEST_BYTES = 8192


class CollectiveMonitor:
    def __init__(self, directory: RankDirectory, progress: SharedProgress) -> None:
        self._directory = directory
        self._progress = progress
        self._serving_pid: int | None = None
        self._c10d: Any = None

    def install(self, c10d: Any) -> None:
        """Hook into `torch.distributed.distributed_c10d`."""
        self._c10d = c10d
        for name in ("_update_default_pg", "_set_pg_timeout"):
            if hasattr(c10d, name):
                setattr(c10d, name, _followed_by(getattr(c10d, name), self._on_group_change))

    def _on_group_change(self) -> None:
        group = self._c10d.GroupMember.WORLD
        with suppress(Exception):
            timeouts = [each.options._timeout.total_seconds() for each in _backends(group)] if group else []
            self._progress.set_collective_timeout(min(timeouts, default=0))
        if group and self._serving_pid != os.getpid():
            self._serving_pid = os.getpid()
            with suppress(OSError, RuntimeError):
                os.mkfifo(self._directory.requests_to(os.getpid()))
                # Unlike one of `threading`, this thread is hidden from a script that joins all others.
                _thread.start_new_thread(
                    self._serve, (os.open(self._directory.requests_to(os.getpid()), os.O_RDWR),)
                )

    def _serve(self, pipe: int) -> None:
        """Answer each request: an empty line for the counts, or the path to save the flight recorder at."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        answer = self._directory.answer_of(os.getpid())
        unfinished = answer.with_suffix(".new")
        with suppress(OSError):  # The attempt is over.
            while requests := os.read(pipe, _REQUEST_BYTES):
                path, result = os.fsdecode(requests.splitlines()[-1]), {}
                with suppress(Exception):
                    result = self._save_flight_recorder(Path(path)) if path else self._count()
                unfinished.write_text(json.dumps(result))
                unfinished.replace(answer)

    def _save_flight_recorder(self, path: Path) -> dict[str, Any]:
        """Save the recorder that is in use, in the format of torch's own dump at a timeout."""
        used = (
            each
            for each in (_NCCL_RECORDER, _GLOO_RECORDER)
            if _read(each, with_entries=False).get("pg_status")
        )
        if not (recorder := next(used, "")):
            return {}
        pickle, world = sys.modules["pickle"], self._c10d._world
        trace = pickle.loads(getattr(sys.modules["torch"]._C._distributed_c10d, recorder)())
        # gloo records its groups with no name and no ranks, and torchfrtrace needs both.
        if trace["pg_config"].pop("", None):
            for group, name in list(world.pg_names.items()):
                ranks = str(list(world.pg_group_ranks[group]))
                trace["pg_config"][name] = {"name": name, "desc": group.group_desc, "ranks": ranks}
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:  # With "wb", OverwriteGuard takes an earlier dump for a checkpoint.
            file.truncate(0)
            file.write(pickle.dumps(trace))
        return {"saved": True}

    def _count(self) -> dict[str, Any]:
        """Return `Stack.collectives` and `Stack.in_flight`. This makes no CUDA call, so it harms no rank."""
        entries = _read(_GLOO_RECORDER, with_entries=True).get("entries", ())
        recorded = {each["process_group"][0]: each["collective_seq_id"] for each in entries}
        counts, uses_accelerator = {}, False
        for group, name in list(self._c10d._world.pg_names.items()):
            with suppress(Exception):
                count = sum(each._get_sequence_number_for_group() for each in _backends(group, gloo=False))
                uses_accelerator |= count > 0
                # gloo's own sequence number also counts sends and receives, which differ between ranks.
                if any(each._get_sequence_number_for_group() for each in _backends(group, gloo=True)):
                    count += recorded[name]
                counts[name] = count
        statuses = _read(_NCCL_RECORDER, with_entries=False).get("pg_status", {}).values()
        in_flight = any(not each["retired"] for each in entries) or any(
            each["last_completed_collective"] != each["last_enqueued_collective"] for each in statuses
        )
        is_unrecorded = uses_accelerator and not statuses
        return {"collectives": counts, "in_flight": in_flight or (None if is_unrecorded else False)}


def _followed_by(function: Callable[..., Any], callback: Callable[[], None]) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        callback()
        return result

    return wrapper


def _backends(group: Any, *, gloo: bool | None = None) -> list[Any]:
    """Return a process group's backends: all of them, only gloo, or all but gloo."""
    by_name = {each.name(): each for each in map(group._get_backend, group._device_types)}
    return [each for name, each in by_name.items() if gloo in (None, name == "gloo")]


def _read(recorder: str, *, with_entries: bool) -> dict[str, Any]:
    """Return a flight recorder's contents, or nothing if this torch lacks it."""
    with suppress(Exception):
        dump = getattr(sys.modules["torch"]._C._distributed_c10d, f"{recorder}_json")
        return dict(json.loads(dump(with_entries, False)))
    return {}
