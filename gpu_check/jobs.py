"""Run the checks' scripts as local jobs or under torchrun, and read the events that their ranks record."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Event = dict[str, Any]

_SCRIPTS = Path(__file__).with_name("scripts")
_DELETE_SECONDS = 20


class Failed(Exception):
    """A check's outcome is wrong."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


@dataclass
class Job:
    """One check's job. Every wait ends at `deadline`, a time on the monotonic clock."""

    name: str
    directory: Path
    environment: dict[str, str]
    deadline: float

    @property
    def on_gpu(self) -> bool:
        return self.environment["GPU_CHECK_DEVICE"] == "cuda"

    def start(self, script: str, *arguments: str, ranks: int = 1, hang_after: str = "") -> None:
        flags = [f"--name={self.name}", f"--nproc-per-node={ranks}", "--retry=5", "--detach"]
        flags += [f"--hang-after={hang_after}"] if hang_after else []
        self._torchrelay("run", *flags, str(_SCRIPTS / script), *arguments)

    def command(self, verb: str, *flags: str) -> str:
        """Return what `torchrelay VERB NAME` prints."""
        return self._torchrelay(verb, self.name, *flags)

    def finish(self) -> list[dict[str, Any]]:
        """Wait for the job to succeed, and return the attempts of its history."""
        self.command("wait")
        return list(json.loads(self.command("history", "-o", "json"))["attempts"])

    def under_torchrun(self, script: str, *arguments: str) -> list[Event]:
        """Run the script to its end with no torchrelay, and return its events."""
        directory = self.directory / "torchrun"
        directory.mkdir()
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        words = ["torch.distributed.run", *meeting, "--max-restarts=5", str(_SCRIPTS / script), *arguments]
        # Without it, a restarted rank meets the stale keys of the attempt before.
        self._run("torchrun", words, directory, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
        return _read_events(directory)

    def events(self, kind: str | None = None) -> list[Event]:
        return [each for each in _read_events(self.directory) if kind in (None, each["kind"])]

    def wait_for(self, kind: str) -> Event:
        next_look = 0.0
        while not (found := self.events(kind)):
            expect(time.monotonic() < self.deadline, f"time ran out before the script recorded {kind!r}")
            if time.monotonic() > next_look:
                self._expect_not_failed()
                next_look = time.monotonic() + 5
            time.sleep(0.05)
        return found[0]

    def wait_for_top(self, is_ready: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        """Return the job as `top job` gives it, once one of its ranks is ready."""
        while True:
            [shown] = json.loads(self._torchrelay("top", "job", self.name, "-o", "json"))
            if any(map(is_ready, shown.get("ranks", ()))):
                return dict(shown)
            expect(shown["state"] != "Failed", shown["message"])
            expect(time.monotonic() < self.deadline - 1, f"time ran out with the ranks {shown.get('ranks')}")
            time.sleep(0.5)

    def wait_until_stopped(self) -> None:
        while self._status()["instances"]:
            self._expect_not_failed()
            time.sleep(0.2)

    def log_tail(self) -> str:
        self.deadline = time.monotonic() + 5
        with suppress(Failed):
            return self.command("logs", "--tail=40")
        return ""

    @contextmanager
    def deleted_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.deadline = time.monotonic() + _DELETE_SECONDS
            with suppress(Failed):  # It may never have started.
                self.command("delete")

    def _status(self) -> dict[str, Any]:
        return dict(json.loads(self.command("get", "-o", "json")))

    def _expect_not_failed(self) -> None:
        status = self._status()
        expect(status["state"] != "Failed", status["message"])

    def _torchrelay(self, *words: str) -> str:
        return self._run(f"torchrelay {words[0]}", ["torchrelay", *words], self.directory)

    def _run(self, title: str, module_words: list[str], directory: Path, **variables: str) -> str:
        with subprocess.Popen(
            [sys.executable, "-m", *module_words],
            cwd=directory,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process:
            try:
                output, errors = process.communicate(timeout=max(self.deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.terminate()  # torchrun then ends its ranks, which SIGKILL would leave on the GPU.
                raise Failed(f"time ran out in {title}") from None
        expect(process.returncode == 0, f"{title} exited with {process.returncode}\n{errors[-3000:].strip()}")
        return output


def _read_events(directory: Path) -> list[Event]:
    file = directory / "events.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []
