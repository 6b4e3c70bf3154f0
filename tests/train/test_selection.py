"""Whose checkpoint a run takes and which, what it keeps, and what its new settings do."""

import sys
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from tests.train.scripts import counting, network, refusal_of
from torchrelay.protocol.checkpoints import checkpoints_in, list_checkpoints
from torchrelay.protocol.variables import FRESH_VARIABLE, JOB_UID_VARIABLE, JOB_VARIABLE, KEEP_EVERY_VARIABLE
from torchrelay.train import Diverged, FolderRefused, Session


@pytest.fixture
def become(monkeypatch):
    """Makes this process a new attempt of a job: a namesake has another `uid`, and a restart the same."""

    def become(name, uid, *arguments):
        monkeypatch.setenv(JOB_VARIABLE, f"default/{name}")
        monkeypatch.setenv(JOB_UID_VARIABLE, uid)
        monkeypatch.setattr("torchrelay.train.session._finished", set())
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])

    return become


def count_to(folder, total, **options):
    """Return the steps that were taken."""
    with Session(folder, **{"save_every": 1, **options}) as session:
        return list(session.steps(total))


def steps_in(folder, job=None):
    found = list_checkpoints(folder)
    return [each.step for each in found if job is None or each.manifest.origin.job_name == f"default/{job}"]


def test_a_resume_names_its_step_checkpoint_and_job(folder, become, capsys):
    become("a", "1")
    count_to(folder, 2)
    newest = folder / str(checkpoints_in(folder)[0])
    become("a", "2")
    assert count_to(folder, 3) == [2]
    assert capsys.readouterr().err == f"torchrelay: resuming from step 2: {newest}, saved by job default/a\n"


def test_a_strangers_checkpoints_are_neither_resumed_nor_pruned_unasked(folder, become):
    become("a", "1")
    count_to(folder, 4, keep=2)
    become("b", "2")
    with pytest.raises(FolderRefused, match=r"belong to job default/a: .* --resume-from a .* --fresh"):
        count_to(folder, 9)
    assert count_to(folder, 6, keep=1, resume_from="a") == [4, 5]
    become("c", "3")
    assert count_to(folder, 9, keep=1, fresh=True) == list(range(9))
    assert [steps_in(folder, job) for job in "abc"] == [[4, 3], [6], [9]]
    become("a", "1")
    assert count_to(folder, 5) == [4]


def test_a_scripts_second_training_does_not_resume_its_first(folder, become):
    become("a", "1")
    count_to(folder, 2)
    with pytest.raises(FolderRefused, match="give each Session its own directory"):
        count_to(folder, 2)
    with Session(folder) as session:
        assert session.step == 2


def test_fresh_destroys_nothing_and_a_restart_goes_on(folder, become, monkeypatch):
    become("a", "1")
    count_to(folder, 5, keep=2)
    become("a", "2")
    monkeypatch.setenv(FRESH_VARIABLE, "1")
    assert count_to(folder, 2, keep=1) == [0, 1]
    become("a", "2")
    assert count_to(folder, 3, keep=1) == [2]
    assert steps_in(folder) == [3, 5, 4]


@pytest.mark.parametrize("way", ["step", "checkpoint", "directory", "job"])
def test_resume_from_takes_a_step_a_path_or_a_job_and_leaves_those_checkpoints(tmp_path, become, way):
    become("a", "1")
    count_to(tmp_path / "a", 3)
    second = tmp_path / "a" / str(next(each for each in checkpoints_in(tmp_path / "a") if each.step == 2))
    source, first = {
        "step": (2, 2),
        "checkpoint": (second, 2),
        "directory": (second.parent, 3),
        "job": ("a", 3),
    }[way]
    name = "a" if way == "step" else "b"
    become(name, "2")
    assert count_to(tmp_path / name, 5, keep=1, resume_from=source) == list(range(first, 5))
    become(name, "2")
    assert count_to(tmp_path / name, 6, keep=1, resume_from=source) == [5]
    assert steps_in(tmp_path / "a")[-3:] == [3, 2, 1]


@pytest.mark.parametrize(
    ("source", "text"),
    [(7, "no checkpoint of step 7 to resume from: it has 1, 2"), ("nobody", "has no checkpoint")],
)
def test_resuming_from_what_is_not_there_is_refused(folder, become, source, text):
    become("a", "1")
    count_to(folder, 2)
    become("a", "2")
    with pytest.raises(FolderRefused, match=text):
        count_to(folder, 3, resume_from=source)


def test_milestones_are_saved_and_kept_besides_the_newest(folder, tmp_path, monkeypatch):
    count_to(folder, 11, keep=2, keep_every=4)
    monkeypatch.setenv(KEEP_EVERY_VARIABLE, "5")
    count_to(tmp_path / "rare", 11, keep=1, save_every=None)
    assert (steps_in(folder), steps_in(tmp_path / "rare")) == ([11, 10, 8, 4], [11, 10, 5])


def test_the_final_checkpoint_takes_no_second_place(folder):
    count_to(folder, 6, save_every=2, keep=3)
    assert steps_in(folder) == [6, 4, 2]


def rates(folder, total, lr, schedule=None, kind=torch.optim.AdamW, **settings):
    """Return the rate and the weight decay of each step."""
    model, used = network(), []
    optimizer = kind(model.parameters(), lr=lr, **settings)
    scheduler = schedule and schedule(optimizer)
    with Session(folder, model=model, optimizer=optimizer, scheduler=scheduler) as session:
        for _ in session.steps(total):
            used.append(tuple(optimizer.param_groups[0][key] for key in ("lr", "weight_decay")))
            model(torch.ones(6)).sum().backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
    return used


@pytest.mark.parametrize(
    "schedule",
    [
        pytest.param(None, id="constant"),
        pytest.param(lambda each: lr_scheduler.StepLR(each, 2, 0.5), id="steps"),
        pytest.param(lambda each: lr_scheduler.LambdaLR(each, lambda step: (step + 1) / 9), id="warm-up"),
        pytest.param(lambda each: lr_scheduler.CosineAnnealingLR(each, 9), id="cosine"),
    ],
)
def test_a_new_rate_and_weight_decay_take_effect(folder, tmp_path, become, schedule):
    become("a", "1")
    rates(folder, 3, 0.1, schedule)
    expected = rates(tmp_path / "other", 7, 0.001, schedule, weight_decay=0.3)[3:]
    used = []
    for total in (5, 7):
        become("a", "2")
        used += rates(folder, total, 0.001, schedule, weight_decay=0.3)
    assert used == list(map(pytest.approx, expected))


def cosine(length, optimizer):
    return lr_scheduler.CosineAnnealingLR(optimizer, length)


def warm_up_then_cosine(length, optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), cosine(length - 2, optimizer)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


def decay_with_cosine(length, optimizer):
    return lr_scheduler.ChainedScheduler(
        [lr_scheduler.ExponentialLR(optimizer, 0.9), cosine(length, optimizer)]
    )


def linear(length, optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / length)


@pytest.mark.parametrize("schedule", [cosine, warm_up_then_cosine, decay_with_cosine, linear])
def test_a_longer_schedule_takes_effect(folder, tmp_path, become, schedule):
    become("a", "1", "4")
    rates(folder, 4, 0.1, partial(schedule, 4))
    expected = rates(tmp_path / "other", 8, 0.1, partial(schedule, 8))[4:]
    become("a", "2", "8")
    assert rates(folder, 8, 0.1, partial(schedule, 8)) == list(map(pytest.approx, expected))


def test_another_optimizer_is_refused_and_fresh_is_named(folder, become):
    become("a", "1")
    rates(folder, 2, 0.1)
    become("a", "2")
    with pytest.raises(FolderRefused, match="--fresh"):
        rates(folder, 4, 0.1, kind=torch.optim.SGD)


def test_other_arguments_or_settings_with_nothing_left_to_train_are_refused(folder, become):
    become("a", "1", "--width=1")
    rates(folder, 2, 0.1)
    become("a", "2", "--width=1")
    assert rates(folder, 2, 0.1) == []
    for arguments, rate in (("--width=2", 0.1), ("--width=1", 0.2)):
        become("a", "3", arguments)
        with pytest.raises(FolderRefused, match="would train nothing: use --fresh"):
            rates(folder, 2, rate)


def diverging(folder, value):
    def spoil(session, step):
        if step == 5 and torch.distributed.get_rank() == 1:
            bias.data[0] = value

    bias = torch.zeros(2, requires_grad=True)
    counting(folder, steps=20, save_every=2, each_step=spoil, bias=bias)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_parameters_that_are_no_longer_finite_are_never_committed(launch, folder, value):
    assert "bias is not finite at step 6" in refusal_of(launch(diverging, 2, value=value), Diverged.__name__)
    assert steps_in(folder) == [4, 2]


def test_a_mask_of_minus_infinity_is_no_divergence(folder):
    model = network()
    model.mask = torch.nn.Parameter(torch.tensor([0, -torch.inf]))
    model.register_buffer("best", torch.zeros(()))
    with Session(folder, model=model) as session:
        for _ in session.steps(1):
            model.best.fill_(-torch.inf)
    assert steps_in(folder) == [1]
