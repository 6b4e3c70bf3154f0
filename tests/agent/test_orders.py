"""Starting, stopping and leaving."""

import os
import signal
import subprocess
import textwrap

import psutil
import pytest

from tests.agent.harness import IDLE, PYTHON, alive, is_alive
from torchrelay.agent import processes
from torchrelay.agent.main import seconds_to_answer
from torchrelay.protocol.messages import Assignment, Order, RankExit

ANNOUNCE = "import os\nprint(os.getpid())\n"
SAVES_ON_TERM = """
import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"term\\n"))
print(os.getpid())
while not os.path.exists("saved"):
    time.sleep(0.01)
print("done")
"""
ALONE = Assignment(0, 1, 0, 1, "127.0.0.1", 1)


def test_ranks_get_torchruns_environment(script):
    names = (
        "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR MASTER_PORT OMP_NUM_THREADS "
        "TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS "
        "TORCHELASTIC_USE_AGENT_STORE"
    )
    agent = script(f"import os\nprint(*(os.environ[name] for name in {names.split()}))", nproc_per_node="2")
    agent.run()
    assert agent.stderr == ""
    place = {"first_rank": 4, "world_size": 6, "pod_rank": 2, "pods": 3, "master_port": 7, "max_restarts": 3}
    agent.lines(2)
    assert sorted(agent.run(lines=2, **place)) == [
        "4 0 6 2 2 127.0.0.1 7 1 job-uid 1 3 False",
        "5 1 6 2 2 127.0.0.1 7 1 job-uid 1 3 False",
    ]
    assert agent.stderr.startswith("torchrelay: attempt 2 starts")


def test_one_ranks_failure_is_only_reported(script):
    agent = script(f"{ANNOUNCE}if os.environ['RANK'] == '1': exit('bad data')\n{IDLE}", nproc_per_node="2")
    agent.start()
    report = agent.until(lambda report: report.endings)
    assert report.endings == [RankExit(1, exit_code=1, traceback="bad data\n", reason="Own")]
    assert report.progress.ended_at is not None
    assert agent.heartbeats().running
    assert len(alive(agent.lines(2))) == 1
    agent.stop()
    assert (agent.over().stopped, agent.report.endings) == (True, report.endings)


def test_a_kill_from_outside_is_not_put_down_to_the_stop_that_follows(script):
    agent = script(ANNOUNCE + IDLE)
    agent.start()
    os.kill(int(agent.lines(1)[0]), signal.SIGKILL)
    agent.stop()
    assert (agent.over().endings, agent.report.stopped) == (
        [RankExit(0, signal="SIGKILL", reason="Own")],
        False,
    )


def test_a_stop_after_success_changes_nothing_and_the_agent_waits_for_its_exit_code(script):
    agent = script("")
    agent.run()
    agent.stop()
    assert not agent.heartbeats().stopped
    agent.amend(exit_code=7)
    assert agent.process.wait() == 7


def test_no_attempt_starts_twice_or_after_its_stop(script):
    agent = script("print('ran')")
    agent.run(lines=1)
    for order in (Order(1), Order(1, ALONE), Order(3), Order(3, ALONE), Order(2, ALONE)):
        agent.coordinator.push(order)
        report = agent.heartbeats()
    assert (report.attempt, report.running, report.stopped, agent.stdout) == (3, False, True, "ran\n")


def test_an_attempt_that_is_stopped_while_the_fork_server_imports_never_runs(pod, installed):
    env = installed({"slow.py": "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"})
    agent = pod([PYTHON, "train.py"], {"train.py": "import slow\nprint('ran')"}, env=env)
    agent.attempt = 1
    agent.coordinator.push(Order(1, ALONE))
    assert not agent.until(lambda report: report.running).ready
    agent.stop()
    assert agent.over().stopped
    (agent.folder / "go").touch()
    assert agent.run(lines=1) == ["ran"] == agent.stdout.split()


def test_a_newer_attempt_first_kills_the_older(script):
    lock = "import fcntl\nheld = open('lock', 'w')\nfcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
    agent = script(lock + ANNOUNCE + IDLE)
    for _ in range(3):
        agent.start()
        agent.lines(1)
    assert (len(alive(agent.stdout.split())), agent.report.endings) == (1, [])


@pytest.mark.parametrize("ending", ["stopped", "exits"])
def test_no_descendant_outlives_the_attempt(script, ending):
    daemon = (
        "import subprocess\nsubprocess.run('setsid sleep 600 & echo $!; (sleep 600 & echo $!)', shell=True)\n"
    )
    agent = script(daemon + (IDLE if ending == "stopped" else ""))
    agent.start()
    pids = agent.lines(2)
    if ending == "stopped":
        agent.stop()
    assert agent.over().ready
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_every_attempt_has_a_port_of_its_own(script):
    listens = (
        "import os, socket\nserver = socket.create_server(('127.0.0.1', int(os.environ['MASTER_PORT'])))\n"
    )
    agent = script(listens + "print(server.getsockname()[1])\n" + IDLE)
    ports = []
    for _ in range(4):
        agent.start()
        ports += [int(agent.lines(1)[0]), agent.until(lambda report: report.running).port]
        agent.stop()
        assert agent.over().port == agent.heartbeats().port
    assert len(set(ports)) == len(ports)


def test_a_graceful_stop_and_the_agents_own_sigterm_signal_a_rank_once(script):
    agent = script(SAVES_ON_TERM)
    agent.start()
    agent.lines(1)
    agent.stop(600)
    agent.lines(2)
    agent.process.terminate()
    agent.until(lambda report: report.leaving)
    (agent.folder / "saved").touch()
    assert agent.process.wait() == 143
    assert agent.stdout.split()[1:] == ["term", "done"]
    report = agent.report
    assert (report.running, report.stopped, report.endings) == (
        False,
        True,
        [RankExit(0, 0, after_stop=True)],
    )


def test_a_later_order_brings_the_kill_forward(script):
    agent = script(SAVES_ON_TERM)
    agent.start()
    agent.lines(1)
    agent.stop(600)
    assert agent.heartbeats().running
    agent.stop(0.01)
    assert agent.over().endings == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_leaving_kills_after_the_grace_even_with_no_coordinator(script, number):
    agent = script(SAVES_ON_TERM, grace_seconds=0.1)
    agent.start()
    pid = agent.lines(1)
    agent.coordinator.close()
    agent.process.send_signal(number)
    assert (agent.process.wait(), alive(pid)) == (143, [])


@pytest.mark.parametrize("linger_seconds", [0, 600])
def test_ranks_that_report_steps_train_on_after_sigterm_only_if_the_order_says_so(script, linger_seconds):
    reports = "from torchrelay.protocol.shared_progress import SharedProgress\n"
    reports += "SharedProgress.of_this_rank().set_step(1)\n"
    agent = script(reports + textwrap.dedent(SAVES_ON_TERM))
    agent.start()
    agent.lines(1)
    agent.amend(linger_seconds=linger_seconds)
    agent.heartbeats()
    agent.process.terminate()
    if linger_seconds:
        report = agent.heartbeats(20)
        assert (report.leaving, report.stopped) == (True, False)
        agent.stop(600)
    assert agent.lines(2)[1] == "term"


@pytest.mark.parametrize(
    ("grace", "is_held", "seconds"),
    [
        pytest.param(120, False, 1, id="ranks that save by themselves are soon told to"),
        pytest.param(4, False, 0.5, id="and keep most of a short grace"),
        pytest.param(120, True, 5, id="an AIMaster's outlast a busy operator"),
        pytest.param(4, True, 2, id="but never their grace"),
    ],
)
def test_how_long_the_coordinator_has_to_answer_sigterm(grace, is_held, seconds):
    assert seconds_to_answer(grace, is_held=is_held) == seconds


def test_a_leaving_agent_starts_nothing(script):
    agent = script(SAVES_ON_TERM)
    agent.start()
    agent.lines(1)
    agent.process.terminate()
    agent.lines(2)
    agent.coordinator.push(Order(2, ALONE))
    assert agent.process.wait() == 143
    assert (agent.report.attempt, agent.report.stopped, len(agent.stdout.split())) == (2, True, 2)


def test_leaving_after_success_exits_0(script):
    agent = script("")
    agent.run()
    agent.process.terminate()
    assert agent.process.wait() == 0


def test_sigterm_reaches_the_trainer_behind_shells_which_gets_its_grace(pod):
    files = {"train.py": SAVES_ON_TERM, "run.sh": f"{PYTHON} train.py | cat\necho next"}
    agent = pod(["sh", "-c", "sh run.sh; true"], files)
    agent.start()
    agent.lines(1)
    agent.stop(600)
    agent.lines(2)
    assert agent.heartbeats().running
    (agent.folder / "saved").touch()
    assert agent.over().stopped
    assert agent.lines(2)[1] == "term"
    assert "next" not in agent.stdout


def test_ranks_die_with_a_killed_agent(script):
    agent = script(ANNOUNCE + IDLE)
    agent.start()
    agent.lines(1)
    children = [child.pid for child in psutil.Process(agent.process.pid).children()]
    agent.process.kill()
    agent.wait(lambda: not alive(children))


def test_as_pid_1_it_reaps_all_orphans_and_spares_those_of_an_exec(script):
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs a PID namespace")
    agent = script(ANNOUNCE + IDLE, prefix=unshare)
    agent.start()
    agent.lines(1)
    (init,) = psutil.Process(agent.process.pid).children()
    subprocess.run(["nsenter", "--pid", f"--target={init.pid}", "sh", "-c", "sleep 600 &"], check=True)
    (orphan,) = agent.wait(lambda: [each for each in init.children() if each.name() == "sleep"])
    agent.stop()
    agent.over()
    assert is_alive(orphan.pid)
    orphan.kill()
    agent.wait(lambda: not psutil.pid_exists(orphan.pid))
    init.terminate()
    assert agent.process.wait() == 143


def test_ps_finds_the_same_descendants_as_proc():
    command = ["sh", "-c", "sh -c 'echo $$; read _'; :"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        grandchild = int(child.stdout.readline())
        assert processes.process_tree(child.pid) == [child.pid, grandchild]
        for parents in (processes.parents_from_proc(), processes.parents_from_ps()):
            assert processes.descendants(child.pid, parents) == [grandchild]


@pytest.mark.parametrize("resumes", [True, False], ids=["until the rank resumes", "for half of the grace"])
def test_with_an_unsaved_snapshot_sigterm_waits(script, resumes):
    text = """
import os, signal, sys, time
from torchrelay.protocol.shared_progress import SharedProgress
print("starting")
while not os.path.exists("go"): time.sleep(0.01)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
SharedProgress.of_this_rank().set_step(5)
time.sleep(600)
"""
    agent = script(text)
    agent.start(has_unsaved_snapshot=True)
    agent.lines(1)
    agent.stop(600 if resumes else 4)
    if resumes:
        assert agent.heartbeats().running
        (agent.folder / "go").touch()
    assert [each.exit_code for each in agent.over().endings] == [7] * resumes
