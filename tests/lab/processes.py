"""Running commands and waiting for conditions."""

import os
import select
import shlex
import subprocess
import time


class LabError(RuntimeError):
    """The lab, or a command run in it, failed."""


def run(*command, check=True, **options):
    """Return the command's standard output. A failure carries its standard error."""
    arguments = [str(part) for part in command]
    if options.get("input") is None:
        options["stdin"] = subprocess.DEVNULL
    result = subprocess.run(arguments, capture_output=True, text=True, errors="replace", **options)
    if check and result.returncode:
        raise LabError(f"{shlex.join(arguments)} exited with {result.returncode}: {result.stderr.strip()}")
    return result.stdout


def succeeds(*command):
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def spawn(*command, log, stdin=subprocess.DEVNULL, **options):
    """Start a daemon in a session of its own, so that a Ctrl-C reaches only the cluster's owner."""
    with log.open("a") as output:
        return subprocess.Popen(
            command, stdin=stdin, stdout=output, stderr=output, start_new_session=True, **options
        )


def wait_until(what, condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise LabError(f"waited {seconds} s for {what}")
        time.sleep(0.1)


def wait_for_exit(pidfd, seconds=None):
    """Return whether the process ended in time."""
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    return bool(poller.poll(None if seconds is None else seconds * 1000))


def reap_forever():
    """Collect orphans, as the first process of a PID namespace must."""
    while True:
        os.wait()
