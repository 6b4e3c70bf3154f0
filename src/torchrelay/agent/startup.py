"""Set up the pod and enter the agent's main loop, starting the fork server as early as possible."""

from __future__ import annotations

import json
import os
import pwd
import signal
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import NoReturn

from torchrelay.agent import processes
from torchrelay.agent.command.function import ShellInstallation, find_function
from torchrelay.agent.command.parser import parse_command
from torchrelay.agent.secrets import SecretMasker
from torchrelay.agent.spawner import RankSpawner, SetupStep
from torchrelay.protocol.launch import (
    CODE_VARIABLE,
    POD_UID_VARIABLE,
    SETUP_FAILED,
    TERMINATION_FILE,
    TOKEN_FILE,
    AgentSettings,
)
from torchrelay.protocol.stored_files import INDEX_FILE, store_for
from torchrelay.protocol.variables import ATTACHED_VARIABLE, OUTPUT_VARIABLE, REQUIREMENTS_VARIABLE

_TERMINATION_LOG = "/dev/termination-log"


def supervise(bundle: str, settings_text: str, words: list[str]) -> NoReturn:
    # Held back until the main loop can answer them.
    signal.pthread_sigmask(signal.SIG_BLOCK, processes.SHUTDOWN_SIGNALS)
    if os.getpid() == 1:
        _fork_from_init()
    processes.adopt_orphans()
    secrets, logs = SecretMasker.take_from_environment(), [Path(_TERMINATION_LOG)]
    try:
        given = json.loads(settings_text)
        settings = AgentSettings(
            **{each.name: given[each.name] for each in fields(AgentSettings) if each.name in given}
        )
        location = Path(bundle).absolute()
        token = location.with_name(TOKEN_FILE).read_text().strip()
        scratch = Path(settings.scratch).absolute()
        scratch.mkdir(parents=True, exist_ok=True)
        logs.append(scratch / TERMINATION_FILE)
        logs[-1].write_bytes(b"")
        _ensure_user_and_home(scratch)
        if code_directory := os.environ.pop(CODE_VARIABLE, ""):
            from torchrelay.agent.code_archive import unpack

            unpack(Path(code_directory), Path.cwd())
        _create_output(logs)
        is_attached = bool(os.environ.pop(ATTACHED_VARIABLE, ""))
        steps: list[SetupStep] = []
        if requirements := os.environ.pop(REQUIREMENTS_VARIABLE, ""):
            from torchrelay.agent.packages.installation import PackageInstallation

            steps.append(PackageInstallation(requirements, scratch, secrets))
        if code_directory and Path(INDEX_FILE).exists():
            from torchrelay.agent.file_fetch import FileFetch

            fetch = FileFetch(store_for(os.environ.get(OUTPUT_VARIABLE, "")), location, scratch, secrets)
            # The requirements may name the project's files, or else bring the driver for a URL.
            steps.insert(len(steps) if "://" in fetch.store else 0, fetch)
        runs = words
        if function := find_function(words):
            runs = function.write(scratch / "function")
            # As if its file were in the working directory.
            os.environ["PYTHONPATH"] = os.pathsep.join(
                filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")])
            )
            steps += [ShellInstallation(function.installation)] if function.installation else []
        command = parse_command(runs, dict(os.environ), needs_launcher=settings.needs_launcher)
        spawner = RankSpawner(command, location, settings, steps)

        # The fork server is importing by now, so these imports delay nothing.
        from torchrelay.agent.logs.recorder import Recorder
        from torchrelay.agent.main import Agent

        pod_uid, results = os.environ.get(POD_UID_VARIABLE, ""), None
        recorder = Recorder(settings, pod_uid, words, secrets) if settings.record else None
        if code_directory:
            from torchrelay.agent.results import ResultCollector

            results = ResultCollector(scratch, settings.record, is_attached=is_attached)
        agent = Agent(settings, pod_uid, token, scratch, spawner, secrets, recorder, results)
    except (OSError, ValueError, TypeError) as error:
        _fail(secrets.masked(f"cannot start: {error}"), 1, logs)
    sender = None
    if settings.log_receiver:
        from torchrelay.agent.logs.tensorboard import EventFileSender

        sender = EventFileSender(settings.logdir, settings.log_receiver, token)
    code = agent.run()
    if sender and (problem := sender.finish()):
        _say(f"the last logs did not reach TensorBoard's pod: {problem}")
    if recorder and (problem := recorder.close()):
        _say(problem)
    if spawner.setup_problem:
        _fail(spawner.setup_problem, code, logs)
    # Not a normal exit, which would wait for a thread that is blocked on stdout or in the resolver.
    os._exit(code)


def _ensure_user_and_home(scratch: Path) -> None:
    """Set USER and HOME for a UID that the image does not know. torch and most caches need them."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        os.environ.setdefault("USER", str(os.getuid()))
    # What a container runtime gives such a user.
    if os.environ.get("HOME", "/") == "/" and not os.access("/", os.W_OK):
        (scratch / "home").mkdir(exist_ok=True)
        os.environ["HOME"] = str(scratch / "home")


def _create_output(logs: list[Path]) -> None:
    """Create the job's output directory, unless it is a URL, or else exit."""
    output = os.environ.get(OUTPUT_VARIABLE, "")
    try:
        if output.startswith("/"):
            Path(output).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        fix = "let the pod's user write to its volume"
        _fail(f"the output {output} cannot be made ({error.strerror}); {fix}", SETUP_FAILED, logs)


def _fork_from_init() -> None:
    """Fork, and return in the child. PID 1 stays behind to reap orphans and forward signals.

    Orphans of `kubectl exec` then go to PID 1 and those of ranks to the agent, which kills only its own.
    """
    awaited = {signal.SIGCHLD, *processes.SHUTDOWN_SIGNALS}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    agent = os.fork()
    if not agent:
        return
    while True:
        number = signal.sigwait(awaited)
        if number != signal.SIGCHLD:
            processes.send(agent, number)
        for pid, code in processes.reap():
            if pid == agent:
                os._exit(code if code >= 0 else 128 - code)


def _fail(reason: str, code: int, logs: list[Path]) -> NoReturn:
    """Write the reason to the termination logs and stderr, and exit."""
    for log in logs:
        with suppress(OSError):
            os.write(os.open(log, os.O_WRONLY), reason.encode(errors="replace"))
    _say(reason)
    processes.kill_descendants()
    os._exit(code)


def _say(line: str) -> None:
    with suppress(OSError):
        os.write(2, f"torchrelay: {line}\n".encode(errors="replace"))
