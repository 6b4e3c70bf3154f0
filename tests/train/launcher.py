"""Runs a function as the ranks of an attempt: real processes, forked from one that has imported torch."""

import json
import multiprocessing
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import until
from torchrelay.protocol.shared_progress import PROGRESS_VARIABLE, SharedProgress

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *("pytest", "s3fs", "datasets", "torchdata.stateful_dataloader", "torch._dynamo"),
        *(f"torch.distributed.{each}" for each in ("fsdp", "nn", "optim", "tensor.parallel")),
        *("torchrelay.train.session", "tests.train.frozen_heap"),
    ]
)


def note(kind, value=None):
    """In a rank: tell the test."""
    with Path(os.environ["NOTES"]).open("a") as file:
        file.write(json.dumps([kind, value]) + "\n")


def wait_until_exists(path):
    until(Path(path).exists, str(path))


def signal_self(number=signal.SIGTERM):
    os.kill(os.getpid(), number)


def host_store():
    """On loopback. Like torchrun's, it is there before the ranks, and outlives them."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class Attempt:
    def __init__(self, home, script, size, arguments, *, port, job, attempt, env):
        home.mkdir()
        self._home = home
        self.progress = [SharedProgress.create(str(home / f"{rank}.board")) for rank in range(size)]
        self.processes = []
        for rank in range(size):
            (home / f"{rank}.notes").touch()
            variables = {
                **os.environ,
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": size,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
                "GLOO_SOCKET_IFNAME": "lo",
                "TORCHELASTIC_USE_AGENT_STORE": True,
                "TORCHELASTIC_RUN_ID": job,
                "TORCHELASTIC_RESTART_COUNT": attempt - 1,
                "TORCHRELAY_SAVE_GRACE": 120,
                PROGRESS_VARIABLE: home / f"{rank}.board",
                "NOTES": home / f"{rank}.notes",
                **{name: value[rank] if isinstance(value, list) else value for name, value in env.items()},
            }
            variables = {name: str(value) for name, value in variables.items() if value is not None}
            process = FORKS.Process(target=_rank, args=(script, arguments, variables, home / f"{rank}.log"))
            process.start()
            self.processes.append(process)

    def notes(self, kind, rank=0):
        lines = (self._home / f"{rank}.notes").read_text().split("\n")[:-1]
        return [value for each, value in map(json.loads, lines) if each == kind]

    def log(self, rank=0):
        return (self._home / f"{rank}.log").read_text()

    def errors(self):
        """Each rank's exception, once all have ended."""
        self.exit_codes()
        return [next(iter(self.notes("error", rank)), None) for rank in range(len(self.processes))]

    def exit_codes(self):
        for rank, process in enumerate(self.processes):
            process.join(90)
            assert process.exitcode is not None, f"rank {rank} hangs:\n{self.log(rank)}"
        return [process.exitcode for process in self.processes]

    def ends_with(self, code):
        codes = self.exit_codes()
        assert set(codes) == {code}, "\n".join([str(codes), *map(self.log, range(len(codes)))])
        return self

    def wait_for_step(self, step):
        def reached():
            assert self.processes[0].is_alive(), self.log()
            return (self.progress[0].read().step or 0) >= step

        until(reached, f"step {step}")

    def kill(self):
        for process in self.processes:
            if process.is_alive():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
        self.exit_codes()


def _rank(script, arguments, variables, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(variables)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    store, rank, size = next(dist.rendezvous("env://"))
    # The training's own group would trip over an earlier attempt's keys. A Session has to look after itself.
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(str(log.parent), store), rank=rank, world_size=size
    )
    dist.barrier()  # A rank that fails at once must not cut off another's start.
    try:
        script(**arguments)
    except Exception as error:
        note("error", f"{type(error).__name__}: {error}")
        raise
