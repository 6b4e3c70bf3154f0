"""The ranks of a training: small collectives apart from its process group, and its data-parallel layout."""

from __future__ import annotations

import errno
import ipaddress
import os
import pickle
import secrets
import socket
import sys
from contextlib import suppress
from datetime import timedelta
from typing import Any, Callable, Iterable, NamedTuple, Sequence, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore
from torch.nn.parallel import DistributedDataParallel

from torchrelay.train.errors import CheckpointFailed, SessionError, StorageFull

Part = TypeVar("Part")
Answer = TypeVar("Answer")

# Only a peer that has gone silent takes this long: one that dies closes its connections.
_TIMEOUT = timedelta(hours=1)
_LENGTH_BYTES = 8


class RankGroup:
    """A gloo group, whatever the training's backend, and keys of its own in the training's store.

    Every rank must make the same calls in the same order, and from one thread at a time.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        # If threads race to MKL's first vector call, one may get an imprecise kernel (pytorch#188792). A
        # resumed run would then differ from an undisturbed one, so one thread makes that call here.
        torch.ones(1, dtype=torch.float32, device="cpu").sqrt()
        grouped = dist.is_initialized()
        if not grouped and int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise SessionError("this job has several ranks: call torch.distributed.init_process_group first")
        self.rank = dist.get_rank() if grouped else 0
        self.size = dist.get_world_size() if grouped else 1
        self._group: Any = None
        self._prefix = ""
        self._shared_error: SessionError | None = None
        self._server: Any = HashStore()
        if self.size > 1:
            # torchrun's store outlives a restart. Under a new prefix there are no stale keys.
            self._prefix = f"torchrelay/{_common_random_number(device)}"
            self._server = dist.distributed_c10d._get_default_store()
            while isinstance(self._server, PrefixStore):
                self._server = self._server.underlying_store
        self.store = PrefixStore(self._prefix, self._server)
        if self.size > 1:
            self.address = self._find_address()
            self._group = self._connect()

    def store_to_wait_on(self) -> Store:
        """Return the same keys by a new connection, since a wait blocks all else on the one that it uses."""
        if not isinstance(self._server, TCPStore):
            return self.store
        client = TCPStore(self._server.host, self._server.port, wait_for_workers=False)
        return PrefixStore(self._prefix, client)

    def scatter(self, part: Callable[[], Part], decide: Callable[[list[Part]], Sequence[Answer]]) -> Answer:
        """Run `part` on every rank and `decide` on rank 0, and give each rank its own answer.

        If either raises, every rank raises the same SessionError. A lost peer is gloo's own RuntimeError.
        """
        own = self._result_or_error(part)
        if self.rank == 0:
            parts = [own, *(self._receive(peer) for peer in range(1, self.size))]
            errors = [each for each in parts if isinstance(each, SessionError)]
            answers = errors[0] if errors else self._result_or_error(lambda: decide(parts))
            if isinstance(answers, SessionError):
                answers = [answers] * self.size
            for peer in range(1, self.size):
                self._send(answers[peer], peer)
            answer: Answer = answers[0]
        else:
            self._send(own, 0)
            answer = self._receive(0)
        if isinstance(answer, SessionError):
            self._shared_error = answer
            raise answer from getattr(own, "__cause__", None) or answer.__cause__
        return answer

    def gather_and_broadcast(
        self, part: Callable[[], Part], decide: Callable[[list[Part]], Answer]
    ) -> Answer:
        """Like `scatter`, but every rank gets the same answer."""
        return self.scatter(part, lambda parts: [decide(parts)] * self.size)

    def run_on_all(self, work: Callable[[], Answer]) -> Answer:
        """Return this rank's own result, once `work` has succeeded on every rank."""
        own: list[Answer] = []
        self.gather_and_broadcast(lambda: own.append(work()), lambda _: None)
        return own[0]

    def run_collective(self, work: Callable[[], object]) -> None:
        """Like `run_on_all`, for work that itself uses this group. An error meets the others' next call."""
        error = self._result_or_error(lambda: work() and None)
        if self._shared_error and error is self._shared_error:
            raise self._shared_error
        self.gather_and_broadcast(lambda: error, lambda _: None)

    def run_on_rank0(self, work: Callable[[], Answer]) -> Answer:
        """Run `work` on rank 0 alone, and give all its result."""
        return self.gather_and_broadcast(lambda: None, lambda _: work())

    def is_same_on_all(self, key: str, value: str) -> bool:
        """Return whether `value` is as rank 0's, or on rank 0 as the last rank's. Each `key` serves once.

        It goes through the store, so it may be called while another thread uses the group.
        """
        self.store.set(f"{key}/{self.rank}", value)
        other = f"{key}/{0 if self.rank else self.size - 1}"
        self.store.wait([other], _TIMEOUT)
        return bool(self.store.get(other) == value.encode())

    def exit_barrier(self) -> None:
        """Keep rank 0 until the others have its last answer, which its exit could otherwise cut off."""
        for peer in range(1, self.size) if self.rank == 0 else [0]:
            with suppress(RuntimeError):
                self._receive(peer) if self.rank == 0 else self._send(None, peer)

    def close(self) -> None:
        """Drop the group. Peers that still wait for this rank get an error."""
        self._group = None

    def _find_address(self) -> str:
        """Return the address by which this rank reaches the store, and so the other ranks."""
        peer, own = _route_to(self._server.host if isinstance(self._server, TCPStore) else "127.0.0.1")
        # The store's own machine may know its name as loopback, and then asks the last rank.
        if self.rank == self.size - 1:
            self.store.set("address", peer)
        elif ipaddress.ip_address(own).is_loopback:
            own = _route_to(self.store.get("address").decode())[1]
        return own

    def _connect(self) -> Any:
        """Bind to this rank's address. Gloo would take the host name's, which may be loopback."""
        gloo: Any = dist.ProcessGroupGloo
        if os.environ.get("GLOO_SOCKET_IFNAME") or not isinstance(self._server, TCPStore):
            return gloo(self.store, self.rank, self.size, _TIMEOUT)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=self.address)], _TIMEOUT
        return gloo(self.store, self.rank, self.size, options)

    def _result_or_error(self, work: Callable[[], object]) -> Any:
        try:
            return work()
        except SessionError as error:
            return error
        except Exception as error:
            text = " ".join(str(error).split())
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            failure = (StorageFull if is_full else CheckpointFailed)(
                f"{type(error).__name__} on rank {self.rank}: {text}"
            )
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


def _route_to(host: str) -> tuple[str, str]:
    """Return a host's address, and this machine's on the way to it. It sends nothing."""
    failure = OSError(f"{host} has no address")
    for family, kind, _, _, address in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(address[0]), probe.getsockname()[0]
        except OSError as error:
            failure = error
    raise failure


def _collective_device(model: torch.device | None) -> torch.device:
    """Return a device for the training's group. NCCL needs each rank on its own GPU, not all on the first."""
    kinds = [entry.split(":")[0] for entry in dist.get_backend_config().split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    for device in (getattr(dist.group.WORLD, "bound_device_id", None), model):
        if isinstance(device, torch.device) and device.type in kinds:
            return device
    module = getattr(torch, kinds[0])
    index = module.current_device() or int(os.environ.get("LOCAL_RANK") or 0) % module.device_count()
    return torch.device(kinds[0], index)


def _common_random_number(device: torch.device | None) -> int:
    """Broadcast a random number: the only use of the training's own group. `device` is the model's."""
    number = torch.tensor([secrets.randbits(63)], device=_collective_device(device))
    dist.broadcast(number, src=0)
    return int(number.item())


class DataParallel(NamedTuple):
    """This rank's position in its data-parallel group."""

    rank: int
    size: int
    partitions: list[int]
    """For each rank of the world, the number of its group. A group replicates one part of the model."""
    is_given: bool

    @property
    def known_rank(self) -> int | None:
        return self.rank if self.is_given else None

    @classmethod
    def of(cls, given: Any, ranks: RankGroup) -> DataParallel:
        """Describe a mesh or a process group, by default the world. It is a collective."""
        if given is None:
            return cls(ranks.rank, ranks.size, [0] * ranks.size, is_given=False)
        groups = ranks.gather_and_broadcast(lambda: members_of(given), _number_groups)
        members = members_of(given)
        return cls(members.index(ranks.rank), len(members), groups, is_given=True)


def members_of(data_parallel: Any) -> list[int]:
    """Return the ranks of a device mesh or a process group, in their order."""
    if hasattr(data_parallel, "mesh"):
        members = list(data_parallel.mesh.flatten().tolist())
    elif isinstance(data_parallel, dist.ProcessGroup):
        members = dist.get_process_group_ranks(data_parallel)
    else:
        members = []
    if not dist.is_initialized() or dist.get_rank() not in members:
        raise SessionError(
            'data_parallel must be a device mesh or a process group with this rank in it, as mesh["dp"]'
        )
    return members


def is_data_parallel(
    modules: Sequence[nn.Module], parameters: Iterable[torch.Tensor], size: int
) -> bool | None:
    """Return whether DDP or FSDP2 makes all ranks replicas of one model, or None if it uses neither."""
    fsdp = sys.modules.get("torch.distributed.fsdp._fully_shard") or sys.modules.get(
        "torch.distributed._composable.fsdp"
    )
    has_fsdp = bool(fsdp) and any(isinstance(each, getattr(fsdp, "FSDPModule", ())) for each in modules)
    groups = [each.process_group.size() for each in modules if isinstance(each, DistributedDataParallel)]
    sharded: list[Any] = [each for each in parameters if is_sharded(each)]
    if not (groups or sharded):
        return None
    # FSDP2 shards along its mesh's last dimension, and replicates along the one before.
    return all(each == size for each in groups) and all(
        has_fsdp
        and each.device_mesh.size() == size
        and all(way.is_replicate() for way in each.placements[:-1])
        for each in sharded
    )


def collectives_started() -> int:
    """Return how many collectives this rank has started in the script's process groups."""
    count = 0
    for group in list(dist.distributed_c10d._world.pg_names):
        for device in group._device_types:
            with suppress(RuntimeError):  # Not every backend counts them.
                backend: Any = group._get_backend(device)
                count += backend._get_sequence_number_for_group()
    return count


def is_sharded(tensor: object) -> bool:
    """Return whether it is a DTensor, without importing that class, whose module has had two names."""
    return hasattr(tensor, "device_mesh")


def local_of(tensor: Any) -> Any:
    """Return this rank's shard of a DTensor, or any other tensor as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def _number_groups(groups: list[list[int]]) -> list[int]:
    distinct = {tuple(each): None for each in groups}
    if len(set(map(len, distinct))) > 1 or sorted(rank for each in distinct for rank in each) != list(
        range(len(groups))
    ):
        raise SessionError("the ranks' data_parallel groups must be of one size, and must not overlap")
    numbers = {group: number for number, group in enumerate(distinct)}
    return [numbers[tuple(each)] for each in groups]
