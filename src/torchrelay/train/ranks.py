"""The ranks' own line to each other, apart from the process group that the training uses."""

from __future__ import annotations

import os
import pickle
import secrets
from contextlib import suppress
from datetime import timedelta
from typing import Any, Callable, Sequence, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from torchrelay.train.errors import CheckpointFailed, SessionError

Part = TypeVar("Part")
Answer = TypeVar("Answer")

# Only a peer that has gone silent takes this long: one that dies closes its connections.
_PATIENCE = timedelta(hours=1)
_LENGTH_BYTES = 8


class Ranks:
    """A gloo group, whatever the training's backend, and keys of its own in the training's store.

    Every rank must make the same calls in the same order, and from one thread at a time.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        grouped = dist.is_initialized()
        if not grouped and int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise SessionError("this job has several ranks: call torch.distributed.init_process_group first")
        self.rank = dist.get_rank() if grouped else 0
        self.size = dist.get_world_size() if grouped else 1
        self._group: Any = None
        self._prefix = ""
        self._server: Any = HashStore()
        if self.size > 1:
            # torchrun's store outlives a restart. Under a new prefix there are no stale keys.
            self._prefix = f"torchrelay/{_common_random_number(device)}"
            self._server = dist.distributed_c10d._get_default_store()
            while isinstance(self._server, PrefixStore):
                self._server = self._server.underlying_store
        self.store = PrefixStore(self._prefix, self._server)
        if self.size > 1:
            self._group = dist.ProcessGroupGloo(self.store, self.rank, self.size, _PATIENCE)

    def store_to_wait_on(self) -> Store:
        """The same keys by a new connection, since a wait blocks all else on the one that it uses."""
        if not isinstance(self._server, TCPStore):
            return self.store
        client = TCPStore(self._server.host, self._server.port, wait_for_workers=False)
        return PrefixStore(self._prefix, client)

    def scatter(self, part: Callable[[], Part], decide: Callable[[list[Part]], Sequence[Answer]]) -> Answer:
        """Run `part` on every rank and `decide` on rank 0, and give each rank its own answer.

        If either raises, every rank raises the same SessionError. A lost peer is gloo's own RuntimeError.
        """
        own = self._outcome(part)
        if self.rank == 0:
            parts = [own, *(self._receive(peer) for peer in range(1, self.size))]
            errors = [each for each in parts if isinstance(each, SessionError)]
            answers = errors[0] if errors else self._outcome(lambda: decide(parts))
            if isinstance(answers, SessionError):
                answers = [answers] * self.size
            for peer in range(1, self.size):
                self._send(answers[peer], peer)
            answer: Answer = answers[0]
        else:
            self._send(own, 0)
            answer = self._receive(0)
        if isinstance(answer, SessionError):
            raise answer from getattr(own, "__cause__", None) or answer.__cause__
        return answer

    def agree(self, part: Callable[[], Part], decide: Callable[[list[Part]], Answer]) -> Answer:
        """As `scatter`, with one answer for all."""
        return self.scatter(part, lambda parts: [decide(parts)] * self.size)

    def each(self, work: Callable[[], object]) -> None:
        """Return once `work` has succeeded on every rank."""
        self.agree(lambda: work() and None, lambda _: None)

    def first(self, work: Callable[[], Answer]) -> Answer:
        """Run `work` on rank 0 alone, and give all its result."""
        return self.agree(lambda: None, lambda _: work())

    def part(self) -> None:
        """Keep rank 0 until the others have its last answer, which its exit could otherwise cut off."""
        for peer in range(1, self.size) if self.rank == 0 else [0]:
            with suppress(RuntimeError):
                self._receive(peer) if self.rank == 0 else self._send(None, peer)

    def close(self) -> None:
        """Peers that still wait for this rank get an error."""
        self._group = None

    def _outcome(self, work: Callable[[], object]) -> Any:
        try:
            return work()
        except SessionError as error:
            return error
        except Exception as error:
            text = " ".join(str(error).split())
            failure = CheckpointFailed(f"{type(error).__name__} on rank {self.rank}: {text}")
            failure.__cause__ = error
            return failure

    def _send(self, value: object, peer: int) -> None:
        data = pickle.dumps(value)
        for piece in (len(data).to_bytes(_LENGTH_BYTES, "big"), data):
            self._group.send([torch.frombuffer(bytearray(piece), dtype=torch.uint8)], peer, 0).wait()

    def _receive(self, peer: int) -> Any:
        length = int.from_bytes(self._receive_bytes(_LENGTH_BYTES, peer), "big")
        return pickle.loads(self._receive_bytes(length, peer))

    def _receive_bytes(self, count: int, peer: int) -> bytearray:
        data = bytearray(count)
        self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], peer, 0).wait()
        return data


def _common_random_number(device: torch.device | None) -> int:
    """The only use of the training's own process group. `device` is the model's, for NCCL."""
    kinds = [entry.split(":")[0] for entry in dist.get_backend_config().split(",")]
    if "cpu" in kinds:
        device = torch.device("cpu")
    elif device is None or device.type not in kinds:
        device = torch.device(kinds[0])
    number = torch.tensor([secrets.randbits(63)], device=device)
    dist.broadcast(number, src=0)
    return int(number.item())
