"""A local container's log on disk: every byte, within a bound, read with no more work than needed."""

import pytest

from torchrelay.local.store import logs
from torchrelay.local.store.disk import BallastFile


@pytest.fixture
def log(tmp_path):
    return tmp_path / "pod.pytorch.log"


def writer_of(log, **options):
    return logs.LogWriter(log, BallastFile(log.with_name("reserve")), **options)


def text_of(log, **options):
    return b"".join(piece.text for piece in logs.read(log, **options))


def numbered(numbers):
    return b"".join(b"line %d\n" % number for number in numbers)


def test_a_log_keeps_every_byte_however_it_was_cut(log):
    output = b"one\n\n 50%\r100%\r\n\xff\x00 F \nend"
    for size in range(1, len(output) + 1):
        logs.remove(log)
        writer = writer_of(log, segment_bytes=120)
        for start in range(0, len(output), size):
            writer.append(output[start : start + size], 1.5)
        assert text_of(log) == text_of(log, tail=9) == output
        assert text_of(log, tail=2) == b"\xff\x00 F \nend"
        assert list(logs.read(log, tail=0)) == []


def test_a_log_is_bounded_and_keeps_its_end_across_writers(log):
    for number in range(1000):
        if number % 300 == 0:
            writer = writer_of(log, segment_bytes=1000)
        writer.append(numbered([number]), number)
    assert sum(each.stat().st_size for each in log.parent.iterdir()) < logs.KEPT_SEGMENTS * 1030
    kept = text_of(log).count(b"\n")
    assert kept > 120
    assert text_of(log) == numbered(range(1000 - kept, 1000))
    assert text_of(log, tail=100) == text_of(log, since=900) == numbered(range(900, 1000))


def test_a_follower_goes_through_rotations_and_ends_when_the_log_is_removed(log):
    writer = writer_of(log, segment_bytes=1)
    follower = logs.read(log, more_may_come=lambda: True)
    for number in range(10):
        writer.append(numbered([number]), 1)
        assert next(follower).text == numbered([number])
    for number in range(10, 20):
        writer.append(numbered([number]), 1)
    assert b"".join(next(follower).text for _ in range(4)) == numbered(range(16, 20))
    logs.remove(log)
    writer_of(log).append(b"of the next pod\n", 2)
    assert list(follower) == []


@pytest.mark.parametrize("options", [{"tail": 1000}, {"since": 99}, {"tail": 50_000, "since": 99}])
def test_only_the_end_of_a_long_log_is_parsed(log, monkeypatch, options):
    writer = writer_of(log)
    for second in range(100):
        writer.append(numbered(range(1000 * second, 1000 * (second + 1))), second)
    parsed, parse = [], logs._parse
    monkeypatch.setattr(logs, "_parse", lambda record: parsed.append(record) or parse(record))
    assert text_of(log, **options) == numbered(range(99_000, 100_000))
    assert len(parsed) < options.get("tail", 0) + 5000
