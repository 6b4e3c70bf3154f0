"""Histories of jobs too long or too large to run."""

from datetime import timedelta

from tests.plan.scenes import at
from torchrelay.explain.history_view import JobHistory
from torchrelay.model.history import ActivitySeconds, AttemptRecord, Cause, CompactedTotals

HOUR = 3600
NO_TIME, NOTHING_EARLIER = ActivitySeconds(), CompactedTotals()


def attempt(number, kind="", *, rank=None, ranks=2, steps=(None, None), message="", fields=None, **seconds):
    message = message or f"rank {rank} on node1 was killed by SIGKILL"
    return AttemptRecord(
        number=number,
        started_at=at(0),
        ended_at=at(0),
        pods=max(1, ranks // 8),
        world_size=ranks,
        gpus=ranks,
        seconds=ActivitySeconds(**seconds),
        first_step=steps[0],
        last_step=steps[1],
        cause=Cause(kind=kind, message=message, rank=rank) if kind else None,
        **fields or {},
    )


def history(*attempts, earlier=NOTHING_EARLIER, wait=NO_TIME, state="Succeeded"):
    seconds = sum((each.seconds for each in attempts), earlier.seconds + wait)
    return JobHistory(
        name="llama",
        namespace="research",
        state=state,
        message="",
        created_at=at(0),
        until=at(0) + timedelta(seconds=seconds.total),
        seconds=seconds,
        gpu_seconds=sum((each.seconds * each.gpus for each in attempts), earlier.gpu_seconds),
        attempts=attempts,
        earlier=earlier,
        wait=wait,
    )


def one_brief_restart():
    return history(
        attempt(1, "Signal", rank=1, steps=(0, 4000), training=4 * HOUR),
        attempt(2, steps=(3990, 10_000), restarting=0.2, training=6 * HOUR),
    )


def of_5000_attempts():
    spent = ActivitySeconds(starting=30, restarting=4935 * 0.4, redone=4935 * 9, training=4936 * 60)
    causes = {"Signal": 4000, "ConnectionLost": 900, "Resized": 36}
    return history(
        *(
            attempt(
                number,
                "ConnectionLost" if number % 3 else "Signal",
                rank=number % 8,
                ranks=8,
                steps=(number * 1000, number * 1000 + 1150),
                restarting=0.4,
                redone=9,
                training=60,
            )
            for number in range(4937, 5001)
        ),
        earlier=CompactedTotals(attempts=4936, causes=causes, seconds=spent, gpu_seconds=spent * 8),
        state="Failed",
    )
