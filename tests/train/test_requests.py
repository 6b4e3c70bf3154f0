"""SIGTERM to any rank, at any moment, has all ranks save at one step."""

import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.support import until
from tests.train.launcher import note, signal_self, wait_until_exists
from tests.train.scripts import FOREVER, counting, dataset
from torchrelay import train
from torchrelay.protocol.checkpoints import checkpoints_in
from torchrelay.train import Session


def saved_steps(folder):
    return [name.step for name in checkpoints_in(folder)]


@pytest.mark.parametrize("rounds", [5, pytest.param(100, marks=pytest.mark.soak)])
def test_a_signal_to_any_rank_at_any_moment_loses_no_step(launch, folder, rounds):
    chance, step = random.Random(rounds), 0
    for _ in range(rounds):
        size = chance.randint(2, 3)
        attempt = launch(counting, size, save_every=chance.choice([None, 1, 3, "1ms"]))
        attempt.wait_for_step(step + chance.randint(1, 10))
        for process in chance.sample(attempt.processes, chance.randint(1, size)):
            process.terminate()
        attempt.ends_with(143)
        assert attempt.notes("resumed") == [step]
        assert attempt.notes("finished") == []
        step = saved_steps(folder)[0]
        assert {shared.read()[:2] for shared in attempt.progress} == {(step, step)}


def test_rank_0_may_host_the_store_and_still_leaves_cleanly(launch):
    for steps, code in ((3, 0), (FOREVER, 143)):
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            env = {"TORCHELASTIC_USE_AGENT_STORE": False, "MASTER_PORT": reserved.getsockname()[1]}
        attempt = launch(counting, 3, steps=steps, env=env)
        if code:
            attempt.wait_for_step(5)
            attempt.processes[1].terminate()
        assert "c10d" not in attempt.ends_with(code).log(2)


def peer_runs_ahead(folder):
    """Rank 0 is signalled at the end of step 0, when rank 1 is waiting in the collective of step 1."""
    with Session(folder) as session:
        for step in session.steps(FOREVER):
            work = dist.all_reduce(torch.ones(1), async_op=True)
            if dist.get_rank() == 1:
                (folder / f"in-{step}").touch()
            work.wait()
            if dist.get_rank() == 0 and step == 0:
                wait_until_exists(folder / "in-1")
                signal_self()


def test_a_peer_inside_the_next_collective_moves_the_save_on_by_a_step(launch, folder):
    launch(peer_runs_ahead, 2).ends_with(143)
    assert saved_steps(folder) == [2]


def peer_has_left_the_loop(folder):
    with Session(folder) as session:
        for step in session.steps(1):
            note("step", step)
            if dist.get_rank() == 0:
                wait_until_exists(folder / "left")
                signal_self()
        (folder / "left").touch()
        dist.barrier()
    note("after")


def test_a_request_that_the_end_of_the_loop_overtakes_is_met_by_the_final_save(launch, folder):
    assert launch(peer_has_left_the_loop, 2).ends_with(143).notes("after") == []
    again = launch(peer_has_left_the_loop, 2).ends_with(0)
    assert (again.notes("step"), again.notes("after"), saved_steps(folder)) == ([], [None], [1])


def signal_at_the_commit(folder):
    def hook(event, arguments):
        if event == "open" and str(arguments[0]).endswith("manifest.json"):
            signal_self()

    sys.addaudithook(hook)


def test_a_signal_to_one_rank_during_the_final_save_ends_all_alike(launch, folder):
    launch(counting, 2, steps=2, before=signal_at_the_commit).ends_with(143)
    assert saved_steps(folder) == [2]


class SignalsWhenAsked(dict):
    def __copy__(self):
        signal_self()
        return {}


def test_a_signal_during_start_up_ends_the_ranks_with_no_step_and_no_save(launch, folder):
    attempt = launch(counting, 2, early=SignalsWhenAsked()).ends_with(143)
    assert (attempt.progress[0].read().step, saved_steps(folder)) == (0, [])


def evaluating(folder, stop):
    with Session(folder) as session:
        for epoch in session.epochs(2):
            for _ in session.batches(range(4), 2):
                dist.barrier()
            with session.phase("eval"):
                if stop:
                    signal_self()
                dist.barrier()
                note("evaluated", epoch)


def test_a_phase_that_is_signalled_runs_to_its_end_and_not_again(launch):
    assert launch(evaluating, 2, stop=True).ends_with(143).notes("evaluated") == [0]
    assert launch(evaluating, 2, stop=False).ends_with(0).notes("evaluated") == [1]


def stall_writes(folder):
    """Until the file `go` exists."""

    def hook(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".distcp") and "w" in arguments[1]:
            note("writing")
            wait_until_exists(folder / "go")

    sys.addaudithook(hook)


def test_training_goes_on_during_a_periodic_save_and_a_request_then_saves_again(launch, folder):
    attempt = launch(counting, 2, save_every="1ms", before=stall_writes)
    until(lambda: attempt.notes("writing"))
    stalled_at = attempt.progress[0].read().step
    attempt.wait_for_step(stalled_at + 20)
    attempt.processes[1].terminate()
    (folder / "go").touch()
    attempt.ends_with(143)

    requested, periodic = checkpoints_in(folder)[0], checkpoints_in(folder)[-1]
    assert requested.step == attempt.progress[0].read().step
    assert periodic.step <= stalled_at
    for name in checkpoints_in(folder)[:-1]:
        (folder / str(name)).rename(folder / f"aside-{name}")
    assert launch(counting, steps=0).ends_with(0).notes("resumed") == [periodic.step]


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_ranks_death_aborts_the_save_and_the_last_commit_stands(launch, folder, victim):
    launch(counting, steps=2).ends_with(0)
    attempt = launch(counting, 3, before=stall_writes)
    attempt.wait_for_step(4)
    attempt.processes[0].terminate()
    until(lambda: attempt.notes("writing", victim))
    attempt.processes[victim].kill()
    attempt.processes[victim].join()
    (folder / "go").touch()

    assert sorted(attempt.exit_codes()) == [-9, 1, 1]
    assert all("gloo" in error for error in attempt.errors() if error)
    again = launch(counting, steps=0).ends_with(0)
    assert again.notes("resumed") == [2]
    assert "which was cut short" in again.log()


def fail_on_rank_one(session, step):
    if step == 3 and dist.get_rank() == 1:
        raise ValueError("bad batch")


def test_an_exception_saves_nothing_and_is_a_lost_connection_to_the_others(launch, folder):
    peer, culprit = launch(counting, 2, each_step=fail_on_rank_one, collective=False).errors()
    assert culprit == "ValueError: bad batch"
    assert peer == "PeerExited: rank 1 stopped training"
    assert saved_steps(folder) == []


def uneven(folder):
    with Session(folder) as session:
        for _ in session.steps(1 + 2 * dist.get_rank()):
            pass


def test_ranks_that_take_different_steps_fail_and_do_not_hang(launch, folder):
    assert all(launch(uneven, 2).errors())
    assert saved_steps(folder) == []


def group_is_signalled(folder, context):
    """As torchrun does it. The loader for evaluation is the script's own."""
    with Session(folder) as session:
        for _ in session.batches(dataset(), 2, num_workers=1, multiprocessing_context=context):
            for index, _ in enumerate(DataLoader(dataset(), num_workers=1)):
                if index == 0:
                    subprocess.run(f"kill -TERM -{os.getpid()}", shell=True, start_new_session=True)


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.soak)])
def test_loader_workers_outlive_a_signal_to_the_whole_process_group(launch, folder, context):
    assert "Error" not in launch(group_is_signalled, context=context).ends_with(143).log()
    assert saved_steps(folder) == [1]


def terminating_children(folder):
    before = signal.getsignal(signal.SIGTERM)
    with Session(folder):
        child = multiprocessing.Process(target=threading.Event().wait)
        child.start()
        child.terminate()
        child.join()
        program = subprocess.Popen(["sleep", "600"], preexec_fn=os.getpid)
        program.terminate()
        note("codes", [child.exitcode, program.wait()])
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_script_can_still_terminate_its_children_and_gets_the_signal_back(launch):
    assert launch(terminating_children).ends_with(0).notes("codes") == [[-15, -15]]


def own_loop(folder):
    for step in range(1, FOREVER):
        dist.all_reduce(torch.ones(1))
        train.progress(step)
        if train.save_requested() or step == 2:
            with train.phase("save"):
                Path(f"{folder}-{dist.get_rank()}").write_text(str(step))
            train.saved(step)


def test_a_loop_of_ones_own_is_asked_at_one_step_on_all_ranks(launch, folder):
    attempt = launch(own_loop, 3)
    attempt.wait_for_step(5)
    assert attempt.progress[0].read().saved_step == 2
    attempt.processes[2].terminate()
    attempt.ends_with(143)
    (step,) = {int(Path(f"{folder}-{rank}").read_text()) for rank in range(3)}
    assert {shared.read()[:2] for shared in attempt.progress} == {(step, step)}
