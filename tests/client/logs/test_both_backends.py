"""`logs` by rank and attempt, on this machine and on the cluster."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.support import until
from tests.support.backends import TORCHRELAY, refusal
from tests.support.manifests import job, on_spare
from tests.support.supervised import python_role, supervised
from torchrelay import Client, LogOptions

CHATTER = Path(__file__).with_name("chatter.py")
WORD = re.compile(rb"<(\d+) (\d+) ([12]) (\d+)>")
WHO = "rank $RANK of $WORLD_SIZE in try $TORCHELASTIC_RESTART_COUNT"


def words_in(lines):
    """Each as (attempt, rank, stream, number), after checking that its line is credited to its author."""
    words = []
    for line in lines:
        found = [tuple(map(int, each)) for each in WORD.findall(line.text)]
        assert {each[:2] for each in found} <= {(line.attempt, line.rank)}, line
        assert found or line.rank is None or not line.text.strip(), line
        words += found
    return words


@pytest.mark.parametrize("rounds", [8, pytest.param(150, marks=pytest.mark.soak)])
def test_every_line_is_attributed_to_the_rank_and_attempt_that_wrote_it(backend, rounds):
    worker = python_role(backend, CHATTER, str(rounds), replicas=2)
    backend.apply(job(worker=worker, annotations=supervised(), nprocPerNode="3"))
    client = backend.client
    followed = words_in(client.log_lines("train", options=LogOptions(follow=True)))
    assert client.wait("train").succeeded

    lines = list(client.log_lines("train"))
    words = words_in(lines)
    written = {
        (attempt, rank): int(backend.lines(f"wrote-{attempt}-{rank}")[0])
        for attempt in (1, 2)
        for rank in range(6)
    }
    assert Counter(each[:2] for each in set(words)) == written
    assert sorted(followed) == sorted(words) == sorted(set(words))
    assert not any(line.is_saved for line in lines)
    for rank, attempt in ((0, 1), (4, 1), (5, 2)):
        own = [line for line in lines if (line.rank, line.attempt) == (rank, attempt)]
        since = own[len(own) // 2].time
        for options, expected in (
            (LogOptions(), own),
            (LogOptions(tail=7), own[-7:]),
            (LogOptions(since=since), [line for line in own if line.time >= since]),
        ):
            assert list(client.log_lines("train", rank=rank, attempt=attempt, options=options)) == expected

    plain = b"".join(client.logs("train")).splitlines()
    assert all(re.fullmatch(rb"(<[\d ]+>)+\.*|torchrelay: .*|", line) for line in plain)
    assert len(WORD.findall(b"".join(plain))) == sum(written[each] for each in written if each[1] < 3)
    for tail in (1, 40, 3000):
        assert b"".join(client.logs("train", options=LogOptions(tail=tail))).splitlines() == plain[-tail:]
    stamped = b"".join(client.logs("train", options=LogOptions(timestamps=True))).splitlines()
    assert [line.partition(b" ")[2] for line in stamped] == plain


def test_following_a_rank_goes_on_through_a_restart_a_resize_and_another_pod(backend):
    script = f'exec 2>&-; echo "{WHO}"; '
    script += 'test "$TORCHELASTIC_RESTART_COUNT$RANK" = 01 && gate crash && exit 3; gate finish'
    sizes = {"minReplicas": 1, "maxReplicas": 3}
    backend.apply(job(worker=backend.role(script, 2), annotations=supervised(), elasticPolicy=sizes))
    client = backend.client

    def start(*flags):
        return subprocess.Popen(
            [TORCHRELAY, "logs", "train", "-f", *flags], stdout=subprocess.PIPE, text=True
        )

    with start("--rank=0") as rank, start("--attempt=1", "--rank=1") as attempt:
        try:
            assert rank.stdout.readline() == "[rank 0, attempt 1] rank 0 of 2 in try 0\n"
            assert attempt.stdout.readline() == "[rank 1, attempt 1] rank 1 of 2 in try 0\n"
            notes = []
            third = Client(notify=notes.append).log_lines("train", rank=2, options=LogOptions(follow=True))
            assert notes == ["job train has no rank 2 now; waiting for a resize that adds it"]
            backend.open_gate("crash")
            assert rank.stdout.readline() == "[rank 0, attempt 2] rank 0 of 2 in try 1\n"
            assert (attempt.stdout.read(), attempt.wait()) == ("", 0)
            client.scale("train", 3)
            assert rank.stdout.readline() == "[rank 0, attempt 3] rank 0 of 3 in try 2\n"
            assert next(third).text == b"rank 2 of 3 in try 2\n"
            first = client.get("train").instances[0].pod
            client.backend.evict(first)
            assert re.fullmatch(r"\[rank 0, attempt 4] rank 0 of \d in try 3\n", rank.stdout.readline())
        finally:
            backend.open_gate("finish")
        # The replacement may join as one more attempt, whose line must not meet a closed pipe.
        assert rank.stdout.read() in ("", "[rank 0, attempt 5] rank 0 of 3 in try 4\n")
    assert rank.returncode == 0

    # The pod that wrote these may outlast the job, and its log with it.
    uid = first.metadata.uid
    until(lambda: all(each.pod.metadata.uid != uid for each in backend.job().instances), "the old pod to go")
    done = backend.cli("logs", "train", "--rank=0", "--attempt=1")
    assert done.stdout == "[rank 0, attempt 1] rank 0 of 2 in try 0\n"
    has_record = not hasattr(backend, "lab")
    assert ("its end comes from the job's history" in done.stderr) != has_record
    lines = list(client.log_lines("train", rank=0))
    assert [(each.attempt, each.is_saved) for each in lines[:4]] == [
        *((attempt, not has_record) for attempt in (1, 2, 3)),
        (4, False),
    ]


def test_the_logs_page(backend, blocks, monkeypatch):
    monkeypatch.chdir(backend.folder)
    script = 'echo "loading shard $RANK"; touch up-$RANK; gate up-0; '
    script += 'test "$RANK$TORCHELASTIC_RESTART_COUNT" = 10 && echo "bad shard" && exit 3; '
    script += "test $TORCHELASTIC_RESTART_COUNT = 1 || gate never"
    backend.apply(job(worker=backend.role(script, 2), annotations=supervised(), cleanPodPolicy="None"))
    backend.cli("wait", "train")
    until(lambda: "Running" not in backend.pods().values(), "every pod to have printed its last")
    blocks.shows(blocks.run())
    assert blocks.python()["errors"] == [(1, 1)]
    everything = backend.cli("logs", "train", "--all").stdout.splitlines()
    assert "[worker-0, attempt 2] torchrelay: attempt 2 starts, cold, because " in "\n".join(everything)
    assert backend.cli("logs", "train", "--all", "--tail=3").stdout.splitlines() == everything[-3:]
    stamped = backend.cli("logs", "train", "--attempt=1", "-i", "worker-1", "--timestamps").stdout
    assert re.fullmatch(r"(\[rank 1, attempt 1] 20\S+Z [a-z 1]+\n){2}", stamped)
    assert "has had no attempt 3; ask for one up to 2" in refusal("logs", "train", "--attempt=3", "-f")
    assert "has no rank 2; ask for one up to 1" in refusal("logs", "train", "--rank=2")
    assert "has no ranks or attempts" in refusal("logs", "train", "--rank=0", "-c", "other")


def test_a_failed_jobs_last_words_outlive_all_its_pods(backend):
    script = (
        "touch up-$RANK; test $RANK = 0 && gate never; gate up-0; printf '1%%\\r99%%\\nno disk\\n'; exit 3"
    )
    backend.apply(
        job(worker=backend.role(script, 2), annotations=supervised(), backoffLimit=0, cleanPodPolicy="All")
    )
    backend.cli("wait", "train", code=1)
    backend.until_pods({})
    done = backend.cli("logs", "train")
    assert done.stdout == "99%\nno disk\n"
    assert "the saved end of rank 1's output in attempt 1" in done.stderr
    assert backend.cli("logs", "train", "--all", "-t", "1").stdout == "[rank 1, attempt 1] no disk\n"
    if hasattr(backend, "lab"):
        assert "none of it was saved" in refusal("logs", "train", "--rank=0")
    else:  # Its record shows that the rank printed nothing.
        assert backend.cli("logs", "train", "--rank=0").stdout == ""


def test_a_plain_jobs_pods_are_merged_and_each_is_a_rank(backend):
    master = backend.role("echo one; gate two; gate three; echo three")
    backend.apply(
        job(master=master, worker=backend.role("gate go; echo two; touch two"), cleanPodPolicy="None")
    )
    with subprocess.Popen([TORCHRELAY, "logs", "train", "--all", "-f"], stdout=subprocess.PIPE) as following:
        try:
            assert following.stdout.readline() == b"[rank 0] one\n"
            backend.open_gate("go")
            assert following.stdout.readline() == b"[rank 1] two\n"
        finally:
            backend.open_gate("go")
            backend.open_gate("three")
        assert following.stdout.read() == b"[rank 0] three\n"
    assert backend.cli("logs", "train", "--all").stdout == "[rank 0] one\n[rank 1] two\n[rank 0] three\n"
    assert backend.cli("logs", "train", "--rank=1").stdout == "[rank 1] two\n"
    assert "is not supervised, so it has no attempts" in refusal("logs", "train", "--attempt=1")


@pytest.mark.soak
def test_lines_keep_their_authors_when_the_kubelet_rotates_the_log(cluster):
    (cluster.folder / "train.py").write_text(
        "import os, time\n"
        "for count in range(10**9):\n"
        "    if os.path.exists('finish'): break\n"
        "    stream = 1 + count // 7 % 2\n"
        "    os.write(stream, f\"<1 {os.environ['RANK']} {stream} {count}>{'.' * 900}\\n\".encode())\n"
        "    time.sleep(0.002)\n"
    )
    worker = python_role(cluster, "train.py", replicas=1)
    cluster.apply(job(worker=worker, annotations=supervised(), nprocPerNode="3"))
    cluster.until_state("Running")

    def is_rotated():
        start = cluster.kubectl("logs", "train-worker-0", "--limit-bytes=200000")
        return len(start) > 190_000 and not re.search(r"<1 \d 1 0>", start)

    until(is_rotated, "the log to be rotated", 200)
    cluster.open_gate("finish")
    cluster.cli("wait", "train")
    lines = list(cluster.client.log_lines("train"))
    known = [line for line in lines if line.rank is not None]
    assert len(lines) - len(known) <= 64 < len(words_in(known))
    assert "lost its beginning" in cluster.cli("logs", "train", "--rank=2").stderr


@pytest.mark.soak
def test_a_pod_whose_node_dies_has_left_its_last_lines(cluster):
    script = f'echo "{WHO}"; test $TORCHELASTIC_RESTART_COUNT = 1 || '
    script += "while sleep 1; do echo >> seconds; done"
    with cluster.lab.spare_node() as node:
        worker = cluster.role(script, 1, pod=on_spare(node, only=False))
        cluster.apply(job(worker=worker, annotations=supervised(lost_after="5s")))
        until(lambda: "rank 0" in cluster.cli("logs", "train", code=None).stdout, "its line")
        assert cluster.job().instances[0].node == node
        until(lambda: len(cluster.lines("seconds")) > 5, "some heartbeats")
        cluster.lab.kill(node)
        cluster.cli("wait", "train")
        done = cluster.cli("logs", "train", "--rank=0")
    assert (
        done.stdout == "[rank 0, attempt 1] rank 0 of 1 in try 0\n[rank 0, attempt 2] rank 0 of 1 in try 1\n"
    )
    assert "comes from the job's history" in done.stderr
