"""A reader's terminal: one command after another, each in a bash of its own that hands its state on."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.lab import tools

_BOOKKEEPING = {"_", "SHLVL", "PWD", "OLDPWD"}
_PRELUDE = """
source {state}.before
trap 'env -0 >{state}.env
      for _name in $(compgen -v -X "![a-z]*"); do declare -p $_name; done >{state}.after' EXIT
set -e -o pipefail
"""


def split_commands(script):
    """Bash says where each ends, so a loop or a here-document stays whole."""
    commands, pending = [], ""
    for line in script.splitlines(keepends=True):
        if pending or (line.strip() and not line.lstrip().startswith("#")):
            pending += line
            if not line.endswith("\\\n") and _is_complete(pending):
                commands.append(pending.strip())
                pending = ""
    assert not pending, f"bash cannot read this:\n{pending}"
    return commands


def _is_complete(command):
    return not subprocess.run(["bash", "-n"], input=command, text=True, capture_output=True).stderr


class Shell:
    def __init__(self, folder):
        self.exported = {}
        """Laid over the test's own environment; None unsets. A test may add to it."""
        self._folder = folder
        self._variables = ""
        self._commands = []

    def start(self, text, *, input=""):
        state = self._folder / f"command-{len(self._commands)}"
        state.with_suffix(".before").write_text(self._variables)
        state.with_suffix(".in").write_text(input)
        path = os.pathsep.join([str(Path(sys.executable).parent), tools.search_path()])
        env = os.environ | {"PATH": path} | self.exported
        env = {name: value for name, value in env.items() if value is not None}
        self._commands.append(Command(text, state, env))
        return self._commands[-1]

    def run(self, text, *, code=0, input=""):
        command = self.start(text, input=input)
        output = command.wait(code=code)
        if (dump := command.state.with_suffix(".env")).exists():  # `exec` leaves none.
            after = dict(entry.split("=", 1) for entry in dump.read_text().split("\0") if entry)
            changed = {name for name, _ in after.items() ^ command.env.items()} - _BOOKKEEPING
            self.exported |= {name: after.get(name) for name in changed}
            self._variables = command.state.with_suffix(".after").read_text()
            os.chdir(after["PWD"])
        return output

    def close(self):
        for command in self._commands:
            command.kill()


class Command:
    def __init__(self, text, state, env):
        self.text, self.state, self.env = text, state, env
        print(f"$ {text}")
        with state.with_suffix(".in").open() as keys, state.with_suffix(".out").open("w") as screen:
            self.process = subprocess.Popen(
                ["bash", "-c", _PRELUDE.format(state=state) + text],
                stdin=keys,
                stdout=screen,
                stderr=screen,
                env=env,
                start_new_session=True,
            )

    @property
    def output(self):
        """So far."""
        return self.state.with_suffix(".out").read_text(errors="replace")

    def wait(self, *, code=0):
        """Its output. With `code=None`, any exit code will do."""
        try:
            ended = self.process.wait()
        finally:
            print(self.output)
        assert code in (None, ended), f"`{self.text}` ended with {ended}, not {code}:\n{self.output}"
        return self.output

    def interrupt(self):
        """Ctrl-C."""
        os.killpg(self.process.pid, signal.SIGINT)

    def kill(self):
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
