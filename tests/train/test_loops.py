"""A Session's loops and reports, with one rank."""

import itertools
import os
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader

from tests.train.launcher import note, signal_self
from torchrelay.protocol.checkpoints import Manifest, checkpoints_in
from torchrelay.protocol.shared_progress import PROGRESS_VARIABLE, SharedProgress
from torchrelay.train import FolderRefused, Session, SessionError, saved
from torchrelay.train.checkpoint import saver
from torchrelay.train.checkpoint.state import TrainingState
from torchrelay.train.runtime import reporting


@pytest.fixture
def shared_progress(tmp_path, monkeypatch):
    monkeypatch.setenv(PROGRESS_VARIABLE, str(tmp_path / "board"))
    reporting._shared_progress.cache_clear()
    yield SharedProgress.create(os.environ[PROGRESS_VARIABLE])
    reporting._shared_progress.cache_clear()


def two_datasets(session):
    for epoch in session.epochs(2):
        for dataset in (range(5), range(10, 13)):
            for batch in session.batches(dataset, 2):
                yield epoch, batch.tolist()


def own_epochs(session):
    for epoch in range(2):
        for batch in session.batches(range(5), 2, drop_last=True):
            yield epoch, batch.tolist()


def short_epochs(session):
    for epoch in session.epochs(3):
        for batch in session.batches(range(9), 2):
            yield epoch, batch.tolist()
            if session.step % 2:
                break


def leaving_loops_that_are_kept(session):
    """As with a progress bar in a variable."""
    kept = []
    for epoch in session.epochs(3):
        kept.append(session.steps(99) if epoch == 1 else session.batches(range(9), 2))
        for item in kept[-1]:
            yield epoch, session.step, torch.as_tensor(item).tolist()
            if session.step % 2:
                break
        del kept[:-2]


def warm_up_then_epochs(session):
    yield from session.steps(2)
    yield from (batch.tolist() for batch in session.batches(range(3), 2))
    yield from two_datasets(session)


def stopping_early(session):
    for step in session.steps(100):
        yield step
        if step == 2:
            break


def stages_that_stop_early(session):
    yield from stopping_early(session)
    for epoch in session.epochs(9):
        yield from (batch.tolist() for batch in session.batches(range(3), 2))
        if epoch == 1:
            break
    yield from session.steps(9)
    for _ in session.epochs(3):
        yield from (batch.tolist() for batch in session.batches(range(3), 2))


def summing_up_each_epoch(session):
    for epoch in session.epochs(4):
        last = None
        for item in session.batches(range(5), 2, drop_last=True) if epoch < 3 else session.steps(8):
            last = int(torch.as_tensor(item).sum())
            yield last
        yield "summary", last + 1


def drawing_everywhere(session):
    torch.manual_seed(0)
    for _ in session.steps(2):
        yield torch.rand(()).item()
    torch.rand(1)
    for _ in session.epochs(2):
        for _ in range(2):
            torch.rand(1)
            for _ in session.batches(range(2), 1):
                yield torch.rand(()).item()
        torch.rand(1)


@pytest.mark.parametrize(
    "loops",
    [
        two_datasets,
        own_epochs,
        short_epochs,
        leaving_loops_that_are_kept,
        warm_up_then_epochs,
        stopping_early,
        stages_that_stop_early,
        summing_up_each_epoch,
        drawing_everywhere,
    ],
)
def test_stopped_in_every_step_loops_give_what_they_give_undisturbed_and_then_no_more(launch, loops):
    whole, in_bits, afterwards = launch(in_three_ways, loops=loops).ends_with(0).notes("items")
    assert in_bits == whole != []
    assert afterwards == []


def in_three_ways(folder, loops):
    with Session(folder / "whole", seed=1) as session:
        note("items", list(loops(session)))
    items, finished = [], False
    while not finished:
        with suppress(SystemExit):
            with Session(folder, seed=len(items) + 1) as session:  # Only the first seed counts.
                for item in loops(session):
                    items.append(item)
                    signal_self()
            finished = True
    note("items", items)
    with Session(folder) as session:
        note("items", list(loops(session)))


def saving_before_evaluation(folder, stop):
    schedule = {"steps": 0}
    with Session(folder, schedule=schedule) as session:
        for _ in session.epochs(2):
            for _ in session.batches(range(4), 2):
                if stop and session.step == 1:
                    signal_self()
            session.save()
            schedule["steps"] += 1
            with session.phase("eval"):
                note("evaluated", schedule["steps"])


def test_a_save_straight_after_the_loop_spares_a_stop_the_evaluation_and_repeats_nothing(launch):
    assert launch(saving_before_evaluation, stop=True).ends_with(143).notes("evaluated") == []
    assert launch(saving_before_evaluation, stop=False).ends_with(0).notes("evaluated") == [1, 2]


def test_an_epochs_last_step_is_reported_at_once_and_saved_at_the_epochs_end(folder, shared_progress):
    with Session(folder, save_every=2) as session:
        for _ in session.epochs(1):
            list(session.batches(range(4), 2))
            assert shared_progress.read().step == 2
    assert Manifest.read(folder / str(checkpoints_in(folder)[-1])).position["epoch"] == 1


def test_a_loop_that_is_done_is_empty_and_another_in_its_place_is_refused(folder):
    for expected in (2, 0):
        with Session(folder) as session:
            assert len(list(session.batches(range(4), 2))) == expected
    with pytest.raises(SessionError, match=r"has 12 samples, .* had 4"), Session(folder) as session:
        next(session.batches(range(12), 2))


@pytest.mark.parametrize(("save_every", "warns"), [(None, False), (5, True), ("10m", True)])
def test_with_periodic_saves_the_grace_must_hold_two(folder, monkeypatch, capsys, save_every, warns):
    monkeypatch.setenv("TORCHRELAY_SAVE_GRACE", "15")
    monkeypatch.setattr(saver, "time", SimpleNamespace(monotonic=itertools.count(0, 10).__next__))
    with Session(folder, save_every=save_every):
        pass
    assert ("may need 20.0 s" in capsys.readouterr().err) == warns


def test_the_cuda_generator_is_that_of_the_models_gpu(monkeypatch):
    gpu, asked = torch.device("cuda:1"), []
    model = torch.nn.Module()
    model.named_parameters = lambda: [("weight", SimpleNamespace(device=gpu, requires_grad=True))]
    for name in ("is_initialized", "is_available"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    for name in ("get_rng_state", "set_rng_state"):
        monkeypatch.setattr(torch.cuda, name, lambda *arguments: asked.append(arguments[-1]))
    random = TrainingState({"model": model}).random
    random.load_state_dict(random.state_dict())
    assert asked == [gpu, gpu]


def test_a_finished_training_goes_on_when_given_a_higher_total(folder):
    for total, expected in ((2, [0, 1]), (2, []), (1, []), (3, [2])):
        with Session(folder) as session:
            assert list(session.epochs(total)) == expected
    assert len(checkpoints_in(folder)) == 2


def test_each_epoch_has_its_own_order_and_the_global_generator_is_left_alone(folder):
    before = torch.get_rng_state()
    with Session(folder) as session:
        orders = [tuple(*map(torch.Tensor.tolist, session.batches(range(20), 20))) for _ in session.epochs(3)]
        assert [each.tolist() for each in session.batches(range(3), 2, shuffle=False)] == [[0, 1], [2]]
    assert len(set(orders)) == 3
    assert torch.equal(torch.get_rng_state(), before)


def test_save_inside_a_step_waits_for_its_end(folder):
    with suppress(KeyboardInterrupt), Session(folder) as session:
        for step in session.steps(3):
            if step == 1:
                session.save()
        session.save()
        session.save()  # Waits for the one before.
        raise KeyboardInterrupt
    assert {name.step for name in checkpoints_in(folder)} == {2, 3}


def phase_on(shared_progress):
    return shared_progress.read().phase, shared_progress.read().phase_limit


def test_steps_phases_and_saves_reach_the_agent(folder, shared_progress):
    class Watcher:
        phases = []

        def state_dict(self):
            self.phases.append(shared_progress.read().phase)

        def load_state_dict(self, state):
            pass

    with Session(folder, watcher=Watcher()) as session:
        assert [shared_progress.read().step for _ in session.steps(3)] == [0, 1, 2]
        with session.phase("eval", hang_after="30m"):
            with session.phase("inner"):
                assert phase_on(shared_progress) == ("inner", 0)
            assert phase_on(shared_progress) == ("eval", 1800)
    assert (Watcher.phases[0], Watcher.phases[-1]) == ("load", "save")
    assert (shared_progress.read().step, shared_progress.read().saved_step, shared_progress.read().phase) == (
        3,
        3,
        "",
    )


def test_a_save_or_a_phase_that_outlasts_the_grace_is_pointed_out_once(folder, monkeypatch, capsys):
    monkeypatch.setenv("TORCHRELAY_SAVE_GRACE", "0")
    with Session(folder, save_every=1) as session:
        for _ in session.steps(3):
            with session.phase("eval"):
                pass
    first, second = capsys.readouterr().err.splitlines()
    assert "phase eval took" in first
    assert "before scheduler.step()" in first
    assert "a save took" in second
    assert second.endswith("raise --save-grace")


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"save_every": "soon"}, ValueError, "not a duration"),
        ({"save_every": 0}, ValueError, "not a positive"),
        ({"save_every": 1.5}, ValueError, "not a duration"),
        ({"keep": 0}, ValueError, "not a positive"),
        ({"best_loss": 1.0}, TypeError, "put it in a dict"),
        ({"models": {"g": torch.nn.Tanh()}}, TypeError, r"models\['g'\], a Tanh, .* keyword of its own"),
        ({"optimizers": [(torch.optim.SGD([torch.ones(1)], 1),)]}, TypeError, r"\[0\]\[0\], a SGD"),
        ({"weights": [torch.ones(1, requires_grad=True)]}, TypeError, "keyword of its own"),
        ({"hooks": {"one": lambda: None}}, SessionError, "the state of hooks cannot be saved"),
        ({"folder": ""}, FolderRefused, "not a directory's path"),
        ({"folder": None}, FolderRefused, "no directory, and TORCHRELAY_OUTPUT is not set"),
        ({"folder": "nowhere://bucket/run"}, FolderRefused, "Protocol not known: nowhere"),
    ],
)
def test_bad_arguments_are_refused_before_any_training(folder, arguments, error, text):
    with pytest.raises(error, match=text), Session(**{"folder": folder, **arguments}):
        pytest.fail("entered")


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (lambda s: s.batches(range(4), 0), ValueError, "global_batch=0"),
        (lambda s: s.batches(range(4), 2, batch_size=2), TypeError, "takes no batch_size"),
        (lambda s: s.batches(ChainDataset([]), 2, shuffle=True), TypeError, "cannot shuffle a stream"),
        (lambda s: s.batches(ChainDataset([])), TypeError, "needs a global_batch"),
        (lambda s: s.batches(DataLoader(range(4)), 2), TypeError, "a loader forms its own batches"),
        (lambda s: s.batches(4, 2), TypeError, "a stream or a loader, not int"),
        (lambda s: list(s.batches(range(4), 2, micro_batch=1)), SessionError, "all the pieces"),
        (lambda s: [list(s.batches(range(4), 2)) for _ in s.steps(1)], SessionError, "inside a step"),
        (
            lambda s: [next(it) for it in [s.batches(range(9), 2)] for _ in s.epochs(2)],
            SessionError,
            "its epoch",
        ),
        (lambda s: s.weighted(torch.ones(())), SessionError, "belongs in the loop"),
        (lambda s: Session("other").__enter__(), SessionError, "one at a time"),
        (lambda s: list(Session("other").steps(1)), SessionError, "inside its `with` block"),
    ],
)
def test_what_would_miscount_steps_is_refused(folder, misuse, error, text):
    with pytest.raises(error, match=text), Session(folder) as session:
        misuse(session)


def test_several_ranks_need_a_process_group(folder, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SessionError, match="init_process_group"), Session(folder):
        pass


def test_a_session_defaults_to_the_jobs_output_and_reports_where_it_saved(
    folder, shared_progress, monkeypatch
):
    monkeypatch.setenv("TORCHRELAY_OUTPUT", str(folder))
    for _ in ("saving", "resuming"):
        saved(0, "ftp://me:secret@127.0.0.1/own")
        assert shared_progress.read().saved_place == "ftp://127.0.0.1/own"
        with Session() as session:
            list(session.steps(1))
        assert shared_progress.read().saved_place == str(folder / "checkpoint-0001-000001-step-1")


@pytest.mark.parametrize(
    "loop", [lambda s: s.steps(9), lambda s: s.batches(range(9), 1)], ids=["steps", "batches"]
)
@pytest.mark.parametrize(("raises", "done"), [(True, 3), (False, 4)], ids=["exception", "break"])
def test_a_step_that_raises_is_not_reported_as_done(tmp_path, shared_progress, loop, raises, done):
    with suppress(ZeroDivisionError), Session(tmp_path / "saved", model=torch.nn.Linear(1, 1)) as session:
        for _ in loop(session):
            if session.step == 3:
                if raises:
                    raise ZeroDivisionError
                break
    assert shared_progress.read().step == done
