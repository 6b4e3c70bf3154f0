"""The parts that need no processes."""

import random
from datetime import timedelta

import numpy
import pytest

from torchrelay.protocol.checkpoints import CorruptCheckpoint, Manifest
from torchrelay.protocol.failures import PEER_EXITED_TYPE
from torchrelay.protocol.shared_progress import SharedProgress
from torchrelay.train.data.sharding import StridedSharding, global_batches
from torchrelay.train.errors import PeerExited
from torchrelay.train.runtime.config import seconds
from torchrelay.train.runtime.rng import RandomState, all_seeds, seeded
from torchrelay.train.runtime.save_coordinator import SaveDecision, combine_offers
from torchrelay.train.storage.remote import redacted


def test_parts_cover_a_batch_once_and_weigh_every_sample_alike():
    chance = random.Random(0)
    for _ in range(2000):
        size = chance.randint(1, 9)
        batch, micro_batch = range(chance.randint(1, 40)), chance.choice([None, 1, 2, 3, 7])
        by_rank = [StridedSharding(rank, size, micro_batch).parts_of(len(batch)) for rank in range(size)]
        parts = [part for each in by_rank for part in each]
        counted = [part for part in parts if part.weight]

        assert len(set(map(len, by_rank))) == 1
        assert all(0 < len(part.places) <= (micro_batch or len(batch)) for part in parts)
        assert sorted(place for part in counted for place in part.places) == list(batch)
        assert all(abs(part.weight / len(part.places) / size - 1 / len(batch)) < 1e-12 for part in counted)


@pytest.mark.parametrize(
    ("start", "samples", "drop_last", "beginnings"),
    [
        pytest.param(0, 10, False, [0, 4, 8], id="the short batch is kept"),
        pytest.param(0, 10, True, [0, 4], id="or dropped"),
        pytest.param(0, 8, True, [0, 4], id="a full one never is"),
        pytest.param(3, 10, False, [3, 7], id="resumed with another global batch"),
        pytest.param(10, 10, False, [], id="all consumed"),
    ],
)
def test_global_batches(start, samples, drop_last, beginnings):
    assert list(global_batches(start, samples, 4, drop_last=drop_last)) == beginnings


@pytest.mark.parametrize(
    ("offers", "decision"),
    [
        pytest.param([(4, None), (5, None)], (5, None), id="the furthest rank decides"),
        pytest.param([(4, 0), (4, None)], (4, 0), id="rank 0 can exit too"),
    ],
)
def test_offers_are_combined(offers, decision):
    assert combine_offers([SaveDecision(*offer) for offer in offers]) == decision


@pytest.mark.parametrize(
    ("duration", "expected"),
    [("90s", 90), ("1h30m", 5400), ("250ms", 0.25), ("1.5m", 90), (timedelta(minutes=1), 60)],
)
def test_durations(duration, expected):
    assert seconds(duration, "limit") == expected


@pytest.mark.parametrize("duration", ["", "10", "0s", "-1s", "1 m", "1m!"])
def test_what_is_no_duration_is_refused(duration):
    with pytest.raises(ValueError, match="is not a duration"):
        seconds(duration, "limit")


@pytest.mark.parametrize("normals", [0, 1, 2, 1001])
def test_a_seeded_block_leaves_numpys_generator_as_it_was(normals):
    numpy.random.seed(1)
    numpy.random.standard_normal(normals)
    kind, keys, *rest = numpy.random.get_state()
    with seeded(all_seeds(0), 0):
        numpy.random.standard_normal()
    assert RandomState().state_dict()["numpy"] == (kind, keys.tolist(), *rest)


def test_no_flipped_bit_in_a_manifest_is_believed_or_taken_for_a_newer_format(tmp_path):
    manifest = Manifest("job", 1, 2, 3, {"step": 10}, {"model": ["key"]}, {"file": "print"})
    path = tmp_path / "manifest.json"
    path.write_bytes(manifest.encode())
    whole = path.read_bytes()
    assert Manifest.read(tmp_path) == manifest
    for bit in range(8 * len(whole)):
        flipped = bytearray(whole)
        flipped[bit // 8] ^= 1 << bit % 8
        with path.open("r+b") as file:
            file.write(flipped)
        with pytest.raises(CorruptCheckpoint):
            Manifest.read(tmp_path)


@pytest.mark.parametrize(
    ("place", "shown"),
    [
        ("/data/run@2?x", "/data/run@2?x"),
        ("s3://bucket/run@2", "s3://bucket/run@2"),
        ("s3://key:se/cr@et@bucket/run", "s3://bucket/run"),
        ("https://token@host:8443/run?signature=secret", "https://host:8443/run"),
        ("sftp://host:22/run@2", "sftp://host:22/run@2"),
        ("zip::ftp://me:secret@host/run", "zip::ftp://host/run"),
        ("abfs://container@account.example/run", "abfs://container@account.example/run"),
    ],
)
def test_a_place_is_shown_without_credentials(place, shown):
    assert redacted(place) == shown


def test_shared_progress_gives_each_saved_step_its_own_place_or_none(tmp_path):
    shared = SharedProgress.create(str(tmp_path / "board"))
    for step, (place, read) in enumerate([("/long/é", "/long/é"), ("", ""), ("/b", "/b"), ("/" * 2000, "")]):
        shared.set_saved_step(step, place)
        assert (shared.read().saved_step, shared.read().saved_place) == (step, read)


def test_the_agent_knows_a_peers_exit_by_its_type():
    assert f"{PeerExited.__module__}.{PeerExited.__qualname__}" == PEER_EXITED_TYPE
