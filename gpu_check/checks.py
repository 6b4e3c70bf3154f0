"""The checks. Each raises `Failed` or returns what it saw. They judge outcomes, and only report times."""

import json
import pickle
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gpu_check.jobs import Event, Job, expect


class Check(NamedTuple):
    name: str
    run: Callable[[Job], str]
    packages: tuple[str, ...] = ()


def warm_start(job: Job) -> str:
    kills = "3" if job.on_gpu else "1"
    job.start("restart.py", kills)
    _expect_causes(job.finish(), *["Signal"] * int(kills))
    _expect_warm(job)
    ours = _restart_seconds(job.events())
    theirs = _restart_seconds(job.under_torchrun("restart.py", kills))
    return f"kill -9 to the next step: {ours:.2f} s, and under torchrun {theirs:.2f} s"


def memory(job: Job) -> str:
    job.start("memory.py")
    _expect_causes(job.finish(), "Signal")
    [held], [again] = job.events("held"), job.events("allocated")
    expect(not again["child_is_alive"], "a child of the killed rank lived on into the next attempt")
    return f"{held['bytes'] / 2**30:.2f} GiB that a killed rank and its child held were allocated again"


def resumption(script: str, job: Job) -> str:
    """The attempts are those of `scripts/disturbances.py`."""
    job.start(script)
    job.wait_for("awaiting_stop")
    job.command("suspend")
    job.wait_until_stopped()
    job.command("resume")
    _expect_causes(job.finish(), "Signal", "Signal", "Suspended")
    _expect_warm(job)
    whole, killed, stopped, last = (
        [each["step"] for each in job.events("step") if each["attempt"] == attempt]
        for attempt in (1, 2, 3, 4)
    )
    expect(
        1 < stopped[0] <= killed[-1] + 1, f"killed in step {killed[-1]}, it went on with step {stopped[0]}"
    )
    expect(last, "the training did not stop when it was suspended")
    expect(last[0] == stopped[-1] + 1, f"stopped after step {stopped[-1]}, it went on with step {last[0]}")
    expect(last[-1] == whole[-1], f"it ended at step {last[-1]} of {whole[-1]}")
    undisturbed, resumed = job.events("trained")
    expect(resumed["device"] == job.environment["GPU_CHECK_DEVICE"], f"it trained on {resumed['device']}")
    expect(resumed["digest"] == undisturbed["digest"], "its weights differ from an undisturbed training's")
    return f"a kill lost {killed[-1] + 1 - stopped[0]} steps and a stop none; the weights are bit-identical"


def snapshot(job: Job) -> str:
    job.environment = job.environment | {"GPU_CHECK_SNAPSHOTS": "1"}
    result = resumption("with_session.py", job)
    expect(job.finish()[2].get("fromSnapshot"), f"{result}, but not from memory")
    return result


def collective_timeout(job: Job) -> str:
    job.start("timeout.py", ranks=1 if job.on_gpu else 2)
    attempts = job.finish()
    wording = "Watchdog caught collective operation timeout" if job.on_gpu else "Timed out waiting"
    expect(wording in job.command("logs"), f"the log lacks {wording!r}")
    causes = _causes(attempts)
    expect(causes in (["Hang"], ["ConnectionLost"]), f"a timeout was taken for {causes}")
    return f"{'the NCCL watchdog' if job.on_gpu else 'gloo'} timed out; restarted after {causes[0]}"


def device_assert(job: Job) -> str:
    job.start("bad_index.py")
    attempts = job.finish()
    _expect_causes(attempts, "Exception")  # The script is at fault, and the GPU is not.
    error = attempts[0]["cause"]["error"]
    wording = "device-side assert triggered" if job.on_gpu else "index out of range"
    expect(wording in error, f"the cause is {error!r}")
    return f"restarted after {wording!r}, and the device worked"


def stacks(job: Job) -> str:
    job.start("busy.py")
    job.wait_for("busy")
    shown = job.command("stacks")
    expect("in wait_for_device" in shown, f"the rank's function is not in its stack\n{shown}")
    (job.directory / "release").touch()
    _expect_causes(job.finish())
    return "showed a rank that waits for its device, which then finished"


def flight_recorder(job: Job) -> str:
    job.start("hang.py", hang_after="5s")
    job.wait_for("reduced")
    [rank] = json.loads(job.command("stacks", "-o", "json"))
    expect(rank["collectives"] == {"0": 2}, f"two collectives were counted as {rank['collectives']}")
    (job.directory / "release").touch()
    _expect_causes(job.finish(), "Hang")
    dump = Path(job.environment["TORCH_FR_DUMP_TEMP_FILE"] + "0")
    expect(dump.exists(), f"{dump} was not saved before the kill")
    calls = [each["profiling_name"] for each in pickle.loads(dump.read_bytes())["entries"]]
    expect(calls == [f"{'nccl' if job.on_gpu else 'gloo'}:all_reduce"] * 2, f"the dump holds {calls}")
    return "counted a rank's collectives, and saved them before it was killed for a hang"


def measurements(job: Job) -> str:
    job.start("measured.py")
    shown = job.wait_for_top(lambda rank: rank.get("compute") and (rank.get("gpuPercent") or not job.on_gpu))
    [rank], values = shown["ranks"], shown["progress"].get("values")
    (job.directory / "release").touch()
    _expect_causes(job.finish())
    expect(values == {"seven": 7}, f"a logged 7 was read as {values}")
    expect(rank["data"] > rank["compute"] > 0.01, f"0.1 s of data and 0.02 s of compute were read as {rank}")
    result = f"a step was {rank['data']:.3f} s of data and {rank['compute']:.3f} s of compute"
    if not job.on_gpu:
        return result
    expect(
        2**30 <= rank["gpuMemory"] <= rank["gpuMemoryTotal"], f"a rank that holds 1 GiB was read as {rank}"
    )
    return f"{result}; NVML gave {rank['gpuPercent']}% and {rank['gpuMemory'] / 2**30:.1f} GiB"


CHECKS = (
    Check("warm-start", warm_start),
    Check("memory", memory),
    Check("session", partial(resumption, "with_session.py")),
    Check("snapshot", snapshot),
    Check("hf", partial(resumption, "with_hf.py"), ("transformers", "accelerate")),
    Check("lightning", partial(resumption, "with_lightning.py"), ("lightning",)),
    Check("top", measurements),
    Check("device-assert", device_assert),
    Check("stacks", stacks),
    Check("hang", flight_recorder),
    Check("timeout", collective_timeout),  # Last, since it kills a rank whose kernel is still running.
)


def _causes(attempts: list[dict[str, Any]]) -> list[str]:
    return [each["cause"]["kind"] for each in attempts if each.get("cause")]


def _expect_causes(attempts: list[dict[str, Any]], *kinds: str) -> None:
    found = _causes(attempts)
    expect(found == list(kinds), f"its attempts ended by {found}, and should have by {list(kinds)}")


def _expect_warm(job: Job) -> None:
    [start] = (line for line in job.command("get").splitlines() if line.startswith("Start:"))
    expect(start.split() == ["Start:", "warm"], " ".join(start.split()))


def _restart_seconds(events: list[Event]) -> float:
    """Return the median time from a kill to the next attempt's first step."""
    kills, steps = ([each["time"] for each in events if each["kind"] == kind] for kind in ("kill", "step"))
    return float(statistics.median(step - kill for kill, step in zip(kills, steps[1:], strict=True)))
