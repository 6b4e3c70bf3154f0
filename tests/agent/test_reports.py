"""What the agent finds out about its ranks, and what it passes on of their output."""

import math
import os
import signal
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.agent.harness import IDLE, PYTHON, wait_for
from torchrelay.agent.connection import encode_within_limit
from torchrelay.protocol import resources
from torchrelay.protocol.messages import (
    MAX_REPORT_BYTES,
    STOPPED,
    UNANSWERED,
    UNWATCHED,
    Progress,
    RankExit,
    RankProgress,
    Report,
    Stack,
)
from torchrelay.protocol.resources import MemoryMonitor, largest_process_bytes
from torchrelay.protocol.shared_progress import SharedProgress

WAITS = """
import os, threading, time
def wait():
    while True: time.sleep(0.01)
threading.Thread(target=wait, daemon=True).start()
print(os.environ["RANK"], os.getpid()); time.sleep(600)
"""


@pytest.mark.parametrize(
    ("text", "error"),
    [
        pytest.param("def load():\n    raise KeyError('x')\nload()", "KeyError: 'x'", id="raised"),
        pytest.param("x = 1\nx = = 2", "SyntaxError: invalid syntax", id="syntax"),
    ],
)
def test_an_exception_looks_as_it_would_without_the_agent(script, text, error):
    agent = script(text)
    ending = agent.fail()
    bare = subprocess.run([PYTHON, "train.py"], cwd=agent.folder, capture_output=True, text=True).stderr
    assert (ending.exit_code, ending.error) == (1, error)
    assert ending.place.endswith("train.py:2")
    assert (
        ending.traceback == bare == agent.wait(lambda: agent.stderr.endswith(f"{error}\n") and agent.stderr)
    )


def test_an_exception_is_reported_before_a_teardown_that_hangs(script):
    agent = script("import atexit, time\natexit.register(time.sleep, 600)\nraise ValueError('nan')")
    agent.start()
    (ending,) = agent.until(lambda report: report.endings).endings
    assert (ending.error, ending.exit_code, agent.report.running) == ("ValueError: nan", None, True)
    agent.stop()
    assert agent.over().endings == [ending]


def test_an_exception_is_reported_though_the_script_has_its_own_hook(script):
    assert script("import sys\nsys.excepthook = print\n{}[1]").fail().error == "KeyError: 1"


def test_a_signal_is_named(script):
    assert script("import os\nos.abort()").fail() == RankExit(0, signal="SIGABRT", reason="Own")


def test_an_abort_is_explained_by_a_line_far_from_the_end_of_stderr(script):
    words = "  what():  CUDA error: uncorrectable ECC error encountered\n"
    ending = script(f"import os\nos.write(2, {words.encode()} + b'frame\\n' * 9000)\nos.abort()").fail()
    assert "ECC" not in ending.traceback
    assert (ending.reason, ending.detail) == (
        "DeviceFault",
        "CUDA error: uncorrectable ECC error encountered",
    )


def test_an_abort_is_explained_though_a_wrapper_sends_stderr_to_stdout(pod):
    error = "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
    text = f"import os\nos.write(2, b'  what():  {error}\\n' + b'frame\\n' * 5000)\nos.abort()"
    ending = pod(["sh", "-c", f"exec {PYTHON} t.py 2>&1"], {"t.py": text}).fail()
    assert (ending.signal, ending.reason, ending.detail) == ("SIGABRT", "PeerLost", error)


def test_a_helpers_exception_is_not_the_ranks(script):
    helpers = "subprocess.run([sys.executable, '-c', '1/0'])\nif not os.fork(): 1/0\nos.wait()\nsys.exit(3)"
    ending = script(f"import os, subprocess, sys\n{helpers}").fail()
    assert (ending.exit_code, ending.error) == (3, "")


@pytest.mark.parametrize(
    ("then", "error"),
    [(f"{PYTHON} -c '[][0]'", "IndexError: list index out of range"), ("ls missing", ""), ("true", "")],
)
def test_behind_a_wrapper_only_the_exception_that_ended_it_counts(pod, then, error):
    agent = pod(["sh", "run.sh"], {"run.sh": f"{PYTHON} -c 'import missing'\n{then}\nexit $?"})
    assert agent.fail().error == error
    assert {ending.error for report in agent.coordinator.reports for ending in report.endings} == {error}


def test_a_command_that_does_not_exist_is_named(pod):
    ending = pod(["no-such-trainer"]).fail()
    assert ending.exit_code == 127
    assert "cannot run no-such-trainer" in ending.traceback


def test_an_oom_kill_is_recognised(pod):
    own = [line.split(":")[2] for line in Path("/proc/self/cgroup").read_text().split() if ":memory:" in line]
    group = Path(f"/sys/fs/cgroup/memory{own[0] if own else '/none'}/agent-test-{uuid.uuid4().hex}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("needs a cgroup v1 of its own")
    try:
        (group / "memory.limit_in_bytes").write_text("100M")
        (group / "memory.swappiness").write_text("0")
        enter = ["sh", "-c", f'echo $$ > {group}/cgroup.procs; exec "$@"', "sh"]
        agent = pod([PYTHON, "train.py"], {"train.py": "data = b'x' * 400_000_000"}, prefix=enter)
        assert agent.fail() == RankExit(0, signal="SIGKILL", out_of_memory=True, reason="Own")
        assert not agent.fail({"train.py": "exit(1)"}).out_of_memory
        agent.close()
    finally:
        wait_for(lambda: not subprocess.run(["rmdir", group], capture_output=True).returncode)


def test_cgroup_v2_files_are_read(monkeypatch):
    files = {
        "/proc/self/cgroup": "0::/pod\n",
        "/sys/fs/cgroup/memory.events": "oom 5\noom_kill 2\noom_group_kill 0\n",
        "/sys/fs/cgroup/cpu.max": "50000 100000\n",
        "/sys/fs/cgroup/memory.max": "1000\n",
        "/sys/fs/cgroup/memory.stat": "anon 600\nfile 390\nshmem 100\nanon_thp 200\ninactive_anon 50\n",
    }
    monkeypatch.setattr(resources, "_text", lambda file: files.get(str(file), ""))
    assert (resources.oom_kills(), resources.usable_cores(), resources.memory_left()) == (2, 1, 300)
    files["/sys/fs/cgroup/memory.max"] = "max\n"
    assert resources.memory_left() == math.inf


def test_a_report_is_due_whenever_the_memory_left_has_halved(monkeypatch):
    monitor, due = MemoryMonitor(), []
    for left in (100, 90, 51, 49, 30, 20, 80, 0, 0):
        monkeypatch.setattr(resources, "memory_left", lambda left=left: left)
        if monitor.poll():
            monitor.on_report()
            due.append(left)
    assert due == [100, 49, 20, 0]


def test_a_ranks_size_is_that_of_its_largest_process():
    script = "data = b'x' * (64 << 20); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", '"$0" -c "$1"; exit', PYTHON, script], **pipes) as shell:
        shell.stdout.readline()
        assert 64 <= largest_process_bytes(shell.pid) >> 20 < 128
        shell.communicate(b"\n")
    assert largest_process_bytes(shell.pid) == 0


@pytest.mark.parametrize("ranks", [1, 64, 5000])
def test_a_report_fits_whatever_the_ranks_say(ranks):
    text = "\N{COLLISION SYMBOL}" * 9000
    ended = f"{text} end"
    endings = [
        RankExit(rank, 1, error=text, place=text, detail=text, traceback=ended) for rank in range(ranks)
    ]
    counts = {f"{group:040}": 10**9 for group in range(999)}
    progress = Progress(ranks=[RankProgress(rank, 10**9, 10**9) for rank in range(ranks)])
    stacks = [Stack(rank, [text] * 100, text=text, collectives=counts) for rank in range(min(ranks, 64))]
    line = encode_within_limit(Report(ranks=ranks, endings=endings, stacks=stacks, progress=progress))
    assert len(line) < MAX_REPORT_BYTES
    assert b' end"' in line


def test_steps_and_phases_come_from_shared_progress(script):
    setup = "from torchrelay.protocol.shared_progress import SharedProgress\n"
    setup += "own = SharedProgress.of_this_rank()\n"
    agent = script(f"{setup}own.set_step(9); own.set_saved_step(5); own.set_phase('eval', 60)\n{IDLE}")
    agent.start()
    progress = agent.until(lambda report: report.progress.phase).progress
    assert (progress.step, progress.saved_step, progress.phase, progress.phase_limit) == (9, 5, "eval", 60)
    assert agent.heartbeats().progress.stepped_at is not None
    assert progress.output_at is None


def test_a_failed_save_stays_in_shared_progress_until_the_next_save(tmp_path):
    progress = SharedProgress.create(str(tmp_path / "board"))
    progress.set_save_failure(0, "no space\n  left" + "!" * 2000)
    failed = progress.read()
    assert (failed.failed_save_step, failed.failed_save_reason[:14]) == (0, "no space left!")
    progress.set_saved_step(7)
    assert (progress.read().failed_save_step, progress.read().failed_save_reason) == (None, "")


def test_an_older_agents_file_with_no_room_for_a_failed_save_keeps_the_rest(tmp_path):
    (tmp_path / "board").write_bytes(bytes(2248))
    rank, agent = SharedProgress(str(tmp_path / "board")), SharedProgress(str(tmp_path / "board"))
    rank.set_step(9)
    rank.set_saved_step(5, "/data")
    rank.set_save_failure(9, "no space left")
    rank.set_collective_timeout(600)
    rank.set_snapshot_step(8)
    rank.set_from_snapshot()
    assert agent.read() == (9, 5, 0, 0, "", 0, "/data", None, "", 0, None, False, None)
    assert agent.timer.read().first_step == 9


def test_lines_of_different_ranks_are_not_torn(script):
    agent = script("import os\nfor _ in range(5000): print(*[os.environ['RANK']] * 4)", nproc_per_node="2")
    assert sorted(agent.run(lines=10_000)) == ["0 0 0 0"] * 5000 + ["1 1 1 1"] * 5000


def test_a_progress_bar_shows_and_counts_as_output_but_not_as_printing(script):
    agent = script(f"import sys\nsys.stderr.write('\\r 10%')\n{IDLE}")
    agent.start()
    agent.wait(lambda: "10%" in agent.stderr)
    assert agent.until(lambda report: report.progress.output_at).progress.printed_at is None


def test_a_blocked_stdout_stops_neither_heartbeats_nor_orders(script):
    agent = script("while True: print('x' * 9999)", stdout=subprocess.PIPE)
    with agent.process.stdout:
        agent.start()
        agent.until(lambda report: report.progress.elapsed - (report.progress.printed_at or 1e9) > 0.3)
        agent.stop()
        assert agent.over().stopped
        agent.amend(exit_code=0)
        assert agent.process.wait() == 0


def test_stacks_are_dumped_once_and_a_stopped_rank_is_marked(script):
    agent = script(WAITS, nproc_per_node="2")
    agent.start()
    pids = dict(map(str.split, agent.lines(2)))
    os.kill(int(pids["1"]), signal.SIGSTOP)
    agent.wait(lambda: agent.stacks()[1].problem == STOPPED)
    agent.amend(dump_stacks=True)
    running, stopped = agent.until(lambda report: report.stacks).stacks
    assert [frame.rpartition("/")[2] for frame in running.frames] == ["train.py:5 in <module>"]
    assert (running.text, stopped) == ("", Stack(1, problem=STOPPED, progress=RankProgress(1)))
    agent.heartbeats()
    agent.amend(dump_stacks=False)
    assert agent.until(lambda report: report.stacks is None).endings == []
    assert agent.wait(lambda: agent.stderr.count(" in wait\n")) == 1


def test_an_order_to_dump_and_stop_dumps_first(script):
    agent = script(WAITS)
    agent.start()
    agent.lines(1)
    agent.amend(assignment=None, dump_stacks=True)
    assert agent.over().stacks[0].frames


def test_the_stacks_command_sees_behind_a_wrapper(pod):
    agent = pod(["sh", "-c", f"{PYTHON} train.py; true"], {"train.py": WAITS})
    assert agent.stacks() == []
    agent.start()
    agent.lines(1)
    (stack,) = agent.stacks()
    assert "train.py:5" in stack.frames[0]
    assert "in wait" in stack.text


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        pytest.param("os.execlp('sh', 'sh', '-c', 'echo; exec sleep 600')", UNWATCHED, id="no handler"),
        pytest.param("signal.pthread_sigmask(0, signal.valid_signals()); print()", UNANSWERED, id="blocked"),
    ],
)
def test_asking_for_stacks_harms_no_rank_that_cannot_answer(script, text, problem):
    agent = script(f"import os, signal\n{text}\n{IDLE}")
    agent.start()
    agent.lines(1)
    assert agent.stacks() == [Stack(0, problem=problem, progress=RankProgress(0))]
    assert agent.heartbeats().endings == []
