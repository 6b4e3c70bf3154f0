"""Only the ranks of one attempt can read each other's snapshot files."""

import socket
from contextlib import closing
from types import SimpleNamespace

import pytest

from torchrelay.train.snapshots.file import SnapshotFile
from torchrelay.train.snapshots.transport import SnapshotTransport

CONTENT = b"the weights of a model"


@pytest.fixture
def transport_of(tmp_path):
    """Makes the transport of an attempt with one rank, or one that takes `address` for that rank's."""
    (tmp_path / "file").write_bytes(CONTENT)
    made = []

    def make(address=None):
        def exchange(part, decide):
            own = part()
            made_address[:] = own
            return decide([address or own])

        made_address = []
        ranks = SimpleNamespace(address="127.0.0.1", size=1, gather_and_broadcast=exchange)
        made.append(SnapshotTransport(ranks, [file]))
        return made[-1], tuple(made_address)

    with closing(SnapshotFile(tmp_path / "file")) as file:
        yield make
        for each in made:
            each.close()


def read(transport, size, **options):
    data = bytearray(size)
    transport.read_into(memoryview(data), 4, rank=0, slot=0, **options)
    return data


def test_a_rank_reads_what_is_there_and_no_more(transport_of):
    transport, _ = transport_of()
    with pytest.raises(ConnectionError):
        read(transport, len(CONTENT))
    assert read(transport, 7) == b"weights"


def test_a_rank_of_another_job_or_attempt_is_neither_served_nor_believed(transport_of):
    own, address = transport_of()
    with pytest.raises(ConnectionError, match="no rank of this attempt"):
        read(transport_of(address)[0], 7)
    assert read(own, 7) == b"weights"


def test_a_client_with_no_key_gets_nothing_and_holds_no_rank_up(transport_of):
    own, address = transport_of()
    with socket.create_connection(address), socket.create_connection(address) as client:
        client.sendall(bytes(4))
        assert CONTENT[4:11] not in client.makefile("rb").read()
        assert read(own, 7) == b"weights"
        own.close()


def test_a_read_waits_for_the_round_that_it_names(transport_of):
    transport, _ = transport_of()
    answers, rounds = [], []
    reader = transport.start_thread(lambda: answers.append((read(transport, 7, after_round=3), rounds[-1])))
    for number in range(4):
        rounds.append(number)
        transport.finish_round(number)
    reader.join()
    assert answers == [(b"weights", 3)]
