"""The agent's signer and the client's reader, with a model of a container runtime between them."""

import random
import re
import threading
import tracemalloc
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import msgspec
import pytest

from tests.support import manifests
from tests.support.supervised import supervised
from torchrelay.agent.logs.forwarder import MarkerWriter
from torchrelay.client import ClusterError, LogOptions
from torchrelay.client.info import describe_all
from torchrelay.client.logs.containers import read_one
from torchrelay.client.logs.lines import since_attempt, strip_markers
from torchrelay.client.logs.ranks import read_lines
from torchrelay.client.logs.source import JobLogs
from torchrelay.dialects.registry import normalise
from torchrelay.model.pod import Pod
from torchrelay.protocol.log_markers import (
    PREFIX,
    SETTLE_SECONDS,
    LineAttributionMarker,
    LogSource,
    checksum,
    parse_marker,
)

START = datetime(2030, 1, 1, tzinfo=timezone.utc)
WORD = re.compile(rb"<(\d+) (\d+|None) \d+>")


class Runtime:
    """Logs a line once it has ended, and reads each stream with a delay of its own."""

    def __init__(self, chance=None, *, is_ordered=False):
        self.now = 0.0
        self.marker_writer = MarkerWriter(self._take, is_ordered=is_ordered, clock=lambda: self.now)
        self.written = {1: b"", 2: b""}
        self._chance, self._is_ordered = chance, is_ordered
        self._held, self._read_at, self._lines = {1: b"", 2: b""}, {1: 0, 2: 0}, []

    def _take(self, stream, data):
        self.written[stream] += data
        stream = 1 if self._is_ordered else stream
        *lines, self._held[stream] = (self._held[stream] + data).split(b"\n")
        for line in lines:
            is_late = self._chance and self._chance.random() < 0.05
            delay = self._chance.random() * SETTLE_SECONDS * 0.99 if is_late else 0
            self._read_at[stream] = max(self._read_at[stream], self.now + delay)
            self._lines.append((self._read_at[stream], line.removesuffix(b"\r") + b"\n"))

    @property
    def log(self):
        return sorted(self._lines, key=lambda each: each[0])


def chatter(seed, *, is_ordered=False):
    """Returns the runtime, and every word that was written."""
    chance, words = random.Random(seed), []
    runtime = Runtime(chance, is_ordered=is_ordered)
    for attempt in range(1, 5):
        ranks = [None, *chance.sample(range(8), chance.choice((1, 3)))]
        for _ in range(60):
            author, data = LogSource(attempt, chance.choice(ranks)), b""
            for _ in range(chance.choice((1, 1, 2, 50))):
                words.append(f"<{attempt} {author.rank} {len(words)}>".encode())
                data += words[-1] + chance.choice((b"\n", b"\n", b"\n", b"\r\n", b"\r", b" @"))
            runtime.marker_writer.write(chance.choice((1, 2)), author, data)
            runtime.now += chance.choice((0, 0, 0.1, 1, 3))
    for stream in (1, 2):
        runtime.marker_writer.write(stream, LogSource(5), b"\n")
    return runtime, words


def served(logs, *, ranks_per_pod=8, attempt=4, around=lambda answer: answer):
    """A finished job whose pods have these logs, as lists of (seconds, line)."""
    manifest = normalise(manifests.job(worker=manifests.role(["true"], len(logs)), annotations=supervised()))
    manifest["metadata"] |= {"namespace": "default", "uid": "job"}
    uids = [f"{index:08}" for index in range(len(logs))]
    latest = {"number": attempt, "members": ",".join(uids), "ranksPerPod": [ranks_per_pod], "masterHost": ""}
    latest |= {"masterPort": 1, "startedAt": START.isoformat()}
    manifest["status"] = {
        "conditions": [{"type": "Succeeded", "status": "True"}],
        "supervision": {"attempt": latest},
    }
    pods = [
        {
            "metadata": {
                "name": f"train-worker-{index}",
                "uid": uid,
                "ownerReferences": [{"uid": "job", "controller": True}],
            },
            "status": {"containerStatuses": [{"name": "pytorch", "state": {"terminated": {}}}]},
        }
        for index, uid in enumerate(uids)
    ]
    (job,) = describe_all([manifest], msgspec.convert(pods, list[Pod]))

    def answer(pod, options):
        log = logs[int(pod.metadata.uid)]
        since = options.since.replace(microsecond=0) if options.since else START
        text = b"".join(
            f"{time:%Y-%m-%dT%H:%M:%S.%f}000Z ".encode() * options.timestamps + line
            for seconds, line in log[-(options.tail or len(log)) :]
            if (time := START + timedelta(seconds=seconds)) >= since
        )
        yield from (text[start : start + 997] for start in range(0, len(text), 997))

    notes = []
    backend = SimpleNamespace(
        record=lambda _: "", read_log=lambda pod, _, options: around(answer(pod, options))
    )
    source = JobLogs(backend, lambda: job, lambda: (each for each in [job]), notes.append)

    def lines(rank=None, attempt=None, **options):
        where = {"instance": None, "container": None, "options": LogOptions(**options)}
        return list(read_lines(source, job, rank=rank, attempt=attempt, **where))

    def plain(**options):
        return b"".join(read_one(source, job, None, None, LogOptions(**options)))

    return SimpleNamespace(lines=lines, plain=plain, notes=notes)


def wrongly_credited(lines):
    return [
        line
        for line in lines
        if {*WORD.findall(line.text)} - {(str(line.attempt).encode(), str(line.rank).encode())}
    ]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.soak) for n in range(6, 200))]
)
def test_origins_are_exact_though_the_streams_overtake_each_other(seed):
    runtime, words = chatter(seed, is_ordered=seed % 3 == 0)
    job = served([runtime.log])
    lines = job.lines()
    assert not wrongly_credited(lines)
    assert sorted(found[0] for line in lines for found in WORD.finditer(line.text)) == sorted(words)
    since = lines[-200].time
    assert job.lines(tail=30) == lines[-30:]
    assert job.lines(since=since) == [line for line in lines if line.time >= since]
    assert job.lines(attempt=2, tail=9) == [line for line in lines if line.attempt == 2][-9:]
    assert job.plain(tail=25).split(b"\n") == job.plain().split(b"\n")[-26:]
    assert not job.notes

    cut = len(runtime.log) // 3
    rotated = served([runtime.log[cut:]])
    # Past the top, only a line that the cut has parted from its claim can go astray.
    markers = (parse_marker(line)[1] for _, line in runtime.log[:cut])
    last_claims = {each.stream: each for each in markers if isinstance(each, LineAttributionMarker)}.values()
    for line in wrongly_credited(rotated.lines()[64:]):
        assert any(
            {checksum(line.text), checksum(line.text[: claim.unfinished_bytes])} & {*claim.checksums}
            for claim in last_claims
        ), line
    assert "lost its beginning" in rotated.notes[0]


def test_without_markers_each_stream_is_what_was_written_however_it_arrives():
    chance, runtime, written = random.Random(0), Runtime(), b""
    for _ in range(300):
        data = b"".join(chance.choices([b"a", b"\n", b"\r", b"@", PREFIX, b"\xff"], k=5))
        runtime.marker_writer.write(1, LogSource(1, chance.randrange(3)), data)
        written += data
    for size in (1, 7, 10**6):
        chunks = (runtime.written[1][at : at + size] for at in range(0, len(runtime.written[1]), size))
        assert b"".join(strip_markers(chunks, stamped=False)) == written


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_a_ranks_own_line_that_looks_like_a_marker_is_kept(ending):
    runtime = Runtime()
    texts = [PREFIX + b"rank 7 attempt 9", b"saw " + PREFIX + b"agent attempt 1", PREFIX + b"quoted", b"end"]
    data = b"".join(text + ending for text in texts)
    for rank in (0, 0, 1):
        runtime.marker_writer.write(1, LogSource(1, rank), data)
    one_by_one = (bytes([each]) for each in runtime.written[1])
    assert b"".join(strip_markers(one_by_one, stamped=False)) == data * 3
    job = served([runtime.log])
    assert [(each.rank, each.text.rstrip()) for each in job.lines()] == [
        (rank, text) for rank in (0, 0, 1) for text in texts
    ]
    assert job.plain(tail=4).splitlines() == texts


def test_an_unfinished_line_is_not_held_back():
    assert next(strip_markers(iter([b"mail me@home"]), stamped=False)) == b"mail me@home"


def test_a_lone_writer_gains_next_to_no_noise_and_keeps_its_lines():
    runtime = Runtime()
    for step in range(1000):
        runtime.marker_writer.write(1, LogSource(1, 7), b'{"step": %d}\n' % step)
        runtime.marker_writer.write(2, LogSource(1, 7), b"\r%d%%" % step)
        runtime.now += 0.1
    assert [text.count(PREFIX) for text in runtime.written.values()] == [3, 1]
    assert all(line.startswith((b"{", PREFIX)) for _, line in runtime.log)


def test_the_end_of_a_log_can_leave_out_the_ranks_of_earlier_attempts():
    runtime = Runtime()
    for author, line in [
        (LogSource(1, 0), b"old\n"),
        (LogSource(1), b"agent\n"),
        (LogSource(2, 0), b"new\n"),
    ]:
        runtime.marker_writer.write(1, author, line)
    log = runtime.written[1]
    assert (since_attempt(log, 0), since_attempt(log, 2)) == (b"old\nagent\nnew\n", b"agent\nnew\n")


def test_a_log_with_no_markers_is_attributed_by_the_status():
    log = list(enumerate([b"one\n"]))
    job = served([log, log], ranks_per_pod=1, attempt=2)
    assert [(each.text, each.attempt) for each in job.lines(rank=1)] == [(b"one\n", 2)]
    job = served([log, log], ranks_per_pod=4, attempt=2)
    assert [(each.pod, each.rank) for each in job.lines(rank=5, attempt=2)] == [("train-worker-1", None)]
    assert "counts as rank 4-7's" in job.notes[0]


def test_a_broken_stream_is_resumed_with_no_line_lost_or_repeated(monkeypatch):
    monkeypatch.setattr("torchrelay.client.logs.source._RETRY_SECONDS", 0)
    runtime, _ = chatter(1)
    whole, allowances = runtime.log, iter(range(20, 10**6, 5))
    log = whole[:100]

    def breaking(answer):
        for _ in range(next(allowances)):
            if not (chunk := next(answer, None)):
                log[:] = whole
                return
            yield chunk
        raise ClusterError("the connection was reset")

    def words(lines):
        return [(word, line.rank) for line in lines for word in re.findall(rb"<.*?>", line.text)]

    assert words(served([log], around=breaking).lines(follow=True)) == words(served([whole]).lines())
    assert next(allowances) > 40


def test_512_pods_are_merged_in_time_order_with_few_requests_at_a_time():
    requests, most, is_full = set(), 0, threading.Event()

    def counting(answer):
        nonlocal most
        requests.add(answer)
        most = max(most, len(requests))
        if most >= 16:
            is_full.set()
        assert is_full.wait(60)
        yield from answer
        requests.remove(answer)

    logs = [
        [
            (0, PREFIX + b"rank %d attempt 1\n" % rank),
            *((step + 1 - rank / 1000, b"x\n") for step in range(5)),
        ]
        for rank in range(512)
    ]
    lines = served(logs, ranks_per_pod=1, attempt=1, around=counting).lines()
    assert [line.rank for line in lines] == [*reversed(range(512))] * 5
    assert most == 16


def test_a_pod_that_cannot_be_read_is_named_and_spoils_no_other():
    failures = [ClusterError("no route to its node")]

    def failing_once(answer):
        for failure in failures[:1]:
            failures.remove(failure)
            raise failure
        return answer

    job = served([[(0, PREFIX + b"rank 0 attempt 1\n"), (0, b"x\n")]] * 3, around=failing_once)
    assert len(job.lines()) == 2
    assert re.fullmatch(r"the log of pod train-worker-\d cannot be read: no route to its node", *job.notes)


def test_a_short_tail_after_a_long_burst_comes_with_no_false_note():
    runtime = Runtime(is_ordered=True)
    runtime.marker_writer.write(1, LogSource(4, 0), b"".join(b"line %d\n" % number for number in range(5000)))
    job = served([runtime.log])
    assert [each.text for each in job.lines(rank=0, tail=1)] == [b"line 4999\n"]
    assert job.notes == []


def test_a_short_tail_does_not_hold_a_long_progress_bar_in_memory():
    def with_bar(answer):
        for chunk in answer:
            before, bar, after = chunk.partition(b"BAR")
            yield before
            yield from (b"\r50%" * 16_000 for _ in range(1000 if bar else 0))
            yield after

    runtime = Runtime(is_ordered=True)
    runtime.marker_writer.write(1, LogSource(4, 0), b"first\nBAR\nlast\n")
    job = served([runtime.log], around=with_bar)
    tracemalloc.start()
    try:
        assert job.plain(tail=1) == b"last\n"
        assert [each.text for each in job.lines(rank=0, tail=1)] == [b"last\n"]
        assert tracemalloc.get_traced_memory()[1] < 32_000_000
    finally:
        tracemalloc.stop()
    assert job.plain(tail=2) == b"\r50%" * 16_000_000 + b"\nlast\n"
