"""The end of each rank's output, as reports carry it."""

import random

import pytest

from tests.agent.harness import PYTHON
from torchrelay.agent.connection import encode_within_limit
from torchrelay.agent.logs.tail import OutputTail
from torchrelay.agent.secrets import SecretMasker
from torchrelay.coordinator.connection import read_report
from torchrelay.protocol.messages import MAX_REPORT_BYTES, Progress, RankExit, Report, Tail
from torchrelay.protocol.variables import SECRET_PREFIX

SECRET = "hunter2 is ä passphrase"
CHATTY = """
import os, sys, time
rank = os.environ["RANK"]
if rank != "0":
    for step in range(1000):
        print(f"rank {rank} step {step}")
while not os.path.exists("go"): time.sleep(0.01)
print(f"rank {rank} has", open("go").read(), end="", file=sys.stderr, flush=True)
open(f"said-{rank}", "w").close()
time.sleep(600)
"""


def end_of(*writes, characters=4096, secrets=()):
    tail = OutputTail()
    for stream, data in writes:
        tail.add(stream, data)
    return tail.end(characters, SecretMasker(secrets))


def test_heartbeats_carry_a_little_and_the_last_report_every_ranks_last_words(pod):
    env = {f"{SECRET_PREFIX}0": "sesame-seed"}
    agent = pod([PYTHON, "train.py"], {"train.py": CHATTY}, nproc_per_node="3", env=env)
    agent.start()
    agent.lines(2000)
    progress = agent.heartbeats().progress
    tail, *others = progress.tails
    assert [each.rank for each in others] == ([2] if progress.largest_rank == 2 else [])
    assert (tail.rank, tail.text[:7], tail.text[-9:]) == (1, "rank 1 ", "step 999\n")
    assert 1000 < len(tail.text) <= 1024
    (agent.folder / "key").write_text("sesame-seed")
    (agent.folder / "key").rename(agent.folder / "go")
    agent.wait(lambda: len(list(agent.folder.glob("said-*"))) == 3)
    agent.stop()
    tails = agent.over().progress.tails
    assert [(each.rank, each.text.splitlines()[-1]) for each in tails] == [
        (rank, f"rank {rank} has ***") for rank in range(3)
    ]
    assert all(4000 < len(each.text) <= 4096 and each.text.startswith("rank") for each in tails[1:])


@pytest.mark.parametrize(
    ("writes", "text"),
    [
        pytest.param([(1, b"a\nb"), (2, b"c\n"), (1, b"d\n")], "a\nc\nbd\n", id="streams do not tear lines"),
        pytest.param([(2, b"\r1%\r2%"), (2, b"\r3%")], "3%\n", id="a bar is its last state"),
        pytest.param([(2, b"1%\r"), (2, b"2%\r"), (2, b"\nok\r\n")], "2%\nok\n", id="also if it ends in CR"),
        pytest.param(
            [(1, b"a\n"), *[(2, b"\r" + b"#" * 9)] * 9999], "a\n#########\n", id="and evicts nothing"
        ),
        pytest.param([(1, b"x" * 10**6 + b"\n")], "x" * 4095 + "\n", id="a long line keeps its end"),
        pytest.param([(1, b"\xff\n")], "\ufffd\n", id="bytes that are not text"),
    ],
)
def test_a_tail_reads_as_the_screen_did(writes, text):
    assert end_of(*writes) == text


def test_no_cut_leaves_a_part_of_a_secret():
    chance = random.Random(0)
    for _ in range(200):
        # Masking shrinks this so much that the edge of what was kept comes into view.
        data = "".join(SECRET + "." * chance.randrange(3) for _ in range(chance.randrange(2, 600))).encode()
        data = data[: -chance.randrange(1, 30)]
        split = chance.randrange(len(data))
        text = end_of((1, data[:split]), (1, data[split:]), secrets=[SECRET])
        assert "***" in text
        assert not any(SECRET[start : start + 3] in text for start in range(len(SECRET) - 2)), text


def test_a_report_too_large_keeps_the_tail_of_the_rank_that_failed():
    tails = [*(Tail(rank, "\0" * 4096) for rank in range(9998)), Tail(9998, "x" * 4000 + "\nlast\n")]
    line = encode_within_limit(
        Report(ranks=9999, endings=[RankExit(9998, 1)], progress=Progress(tails=tails))
    )
    assert len(line) < MAX_REPORT_BYTES
    assert read_report(line).progress.tails[0] == Tail(9998, "last\n")
