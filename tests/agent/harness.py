"""A real agent, started from its bundle, and a coordinator on loopback that does as the test says."""

import io
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec
import psutil

from torchrelay.client.logs.lines import strip_markers
from torchrelay.protocol import bundle
from torchrelay.protocol.launch import BUNDLE_FILE, POD_UID_VARIABLE, TOKEN_FILE, AgentSettings
from torchrelay.protocol.messages import Assignment, Hello, Order, Report, Stack, encode

PATIENCE_SECONDS = 120
HEARTBEAT_SECONDS = 0.1
TORCH_PYTHON = sys.executable
_PAUSE_NOTES = r"torchrelay: cannot connect .*: it does not answer]\n|torchrelay: .*\[CoordinatorConnected]\n"
IDLE = "import time\nwhile True: time.sleep(0.01)\n"


@cache
def oldest_python():
    """One without torchrelay or torch, if the machine has a Python 3.8."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for each in [*pyenv.glob("versions/3.8*/bin/python"), shutil.which("python3.8")]:
        if each and not subprocess.run([each, "-V"], capture_output=True).returncode:
            return str(each)
    return sys.executable


PYTHON = oldest_python()


def wait_for(condition, describe=lambda: ""):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited in vain\n{describe()}"
        time.sleep(0.005)
    return found


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip("\n"))


def alive(pids):
    return [pid for pid in map(int, pids) if is_alive(pid)]


class Coordinator:
    """Serves one agent, one connection at a time."""

    def __init__(self, tls=None):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.order = Order(heartbeat_seconds=HEARTBEAT_SECONDS)
        self.answers = True
        self.hellos, self.reports = [], []
        self.connections = 0
        self._tls = tls
        self._connection = None
        self._lock = threading.Lock()
        threading.Thread(target=self._serve, daemon=True).start()

    def push(self, order):
        self.order = replace(order, heartbeat_seconds=self.order.heartbeat_seconds)
        self.send(encode(self.order))

    def send(self, data):
        with self._lock, suppress(OSError):
            if self._connection:
                self._connection.sendall(data)

    def hang_up(self):
        with suppress(OSError):
            if self._connection:
                self._connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        with suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.hang_up()

    def _serve(self):
        while True:
            try:
                connection, _ = self.listener.accept()
            except OSError:
                return
            self.connections += 1
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(OSError), connection:
                self._converse(
                    self._tls.wrap_socket(connection, server_side=True) if self._tls else connection
                )

    def _converse(self, connection):
        with connection, connection.makefile("rb") as lines:
            if hello := lines.readline():
                self.hellos.append(msgspec.json.decode(hello, type=Hello))
            self._connection = connection
            for line in lines:
                self.reports.append(msgspec.json.decode(line, type=Report))
                if self.answers:
                    self.send(encode(self.order))


class Pod:
    def __init__(
        self, home, command, files=(), *, env=(), tls=None, python=PYTHON, prefix=(), stdout=None, **settings
    ):
        self.home, self.folder, self.python = home, home / "work", python
        self.scratch = self.scratch_in(home)
        self.bundle = home / "secret" / BUNDLE_FILE
        self.folder.mkdir(parents=True, exist_ok=True)
        write(self.folder, dict(files))
        # As in a mounted Secret, the files are links.
        write(home, {f"secret/..data/{TOKEN_FILE}": "sesame"})
        (home / "secret/..data" / BUNDLE_FILE).write_bytes(bundle.build())
        for name in (TOKEN_FILE, BUNDLE_FILE):
            (home / "secret" / name).symlink_to(f"..data/{name}")
        self.coordinator = Coordinator(tls)
        self.attempt = 0
        self._printed_before = 0
        given = AgentSettings("job-uid", "127.0.0.1", self.coordinator.port, str(self.scratch), **settings)
        inherited = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        self.env = {
            **inherited,
            "HOME": str(home),
            "LANG": "C.UTF-8",
            "GLOO_SOCKET_IFNAME": "lo",
            **dict(env),
        }
        with (home / "stdout").open("wb") as out, (home / "stderr").open("wb") as err:
            self.process = subprocess.Popen(
                [*prefix, python, self.bundle, "supervise", given.as_argument(), *command],
                cwd=self.folder,
                env={**self.env, POD_UID_VARIABLE: "pod-uid"},
                stdin=subprocess.DEVNULL,
                stdout=stdout or out,
                stderr=err,
            )

    @staticmethod
    def scratch_in(home):
        """Too long a path for a Unix socket."""
        return home / ("scratch-" + "long" * 30)

    @property
    def stdout(self):
        return self._written("stdout")

    @property
    def stderr(self):
        """Less the notes on a pause of the test's own process, in which its coordinator could not answer."""
        text = self._written("stderr")
        return re.sub(_PAUSE_NOTES, "", text) if self.coordinator.answers else text

    @property
    def report(self):
        return self.coordinator.reports[-1] if self.coordinator.reports else Report()

    def wait(self, condition):
        return wait_for(condition, lambda: f"{self.report}\n{self.stdout[-3000:]}\n{self.stderr[-3000:]}")

    def until(self, condition):
        """The latest report, once it is about the latest attempt and meets the condition."""

        def matching():
            exited = self.process.poll() is not None
            report = self.report
            if self.coordinator.reports and report.attempt == self.attempt and condition(report):
                return report
            assert not exited, f"the agent exited\n{report}\n{self.stderr}"
            return None

        return self.wait(matching)

    def ready(self):
        return self.until(lambda report: report.ready)

    def over(self):
        return self.until(lambda report: not report.running)

    def heartbeats(self, count=3):
        """The report after so many more. By then the agent has acted on every order given."""
        seen = len(self.coordinator.reports)
        self.wait(lambda: len(self.coordinator.reports) >= seen + count)
        return self.report

    def start(self, **place):
        report = self.ready()
        alone = Assignment(0, report.ranks, 0, 1, "127.0.0.1", report.port)
        self.attempt += 1
        self._printed_before = len(self.stdout)
        self.coordinator.push(Order(self.attempt, replace(alone, **place)))

    def stop(self, grace_seconds=0):
        self.coordinator.push(Order(self.attempt, grace_seconds=grace_seconds))

    def amend(self, **changes):
        self.coordinator.push(replace(self.coordinator.order, **changes))

    def lines(self, count):
        """The whole lines that this attempt has printed, once there are at least so many."""

        def printed():
            found = self.stdout[self._printed_before :].split("\n")[:-1]
            return len(found) >= count and found

        return self.wait(printed)

    def run(self, files=(), *, lines=0, **place):
        """One attempt, in which every rank must exit 0. Returns the lines that it printed."""
        write(self.folder, dict(files))
        self.start(**place)
        report = self.over()
        assert [ending.exit_code for ending in report.endings] == [0] * report.ranks, report.endings
        return self.lines(lines) if lines else []

    def fail(self, files=()):
        """One attempt. Returns how its first rank ended."""
        write(self.folder, dict(files))
        self.start()
        return self.over().endings[0]

    def fork_server(self):
        """Its process. Forks have the same command line, but are younger."""
        children = psutil.Process(self.process.pid).children()
        return min(
            (each for each in children if "template" in each.cmdline()), key=psutil.Process.create_time
        )

    def stacks(self):
        command = [self.python, self.bundle, "stacks", self.scratch]
        printed = subprocess.run(command, capture_output=True, check=True, cwd=self.folder).stdout
        return msgspec.json.decode(printed, type=list[Stack])

    def _written(self, stream):
        data = b"".join(strip_markers([(self.home / stream).read_bytes()], stamped=False))
        return io.TextIOWrapper(io.BytesIO(data), errors="replace").read()

    def close(self):
        process_tree = []
        if self.process.poll() is None:
            process_tree = psutil.Process(self.process.pid).children(recursive=True)
            self.process.send_signal(signal.SIGKILL)
        for each in process_tree:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        self.process.wait()
        self.coordinator.close()
