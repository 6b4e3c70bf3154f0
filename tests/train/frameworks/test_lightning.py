"""An interrupted `fit` ends as an undisturbed one, or is refused. An epoch has six steps."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.train.frameworks.faults import SAMPLES, samples_by_step

pytestmark = pytest.mark.xdist_group("frameworks")

STOPPED = 143
RELEASED = Path(__file__).with_name("released_lightning")
ELASTIC = {"TORCHRELAY_ELASTIC": 1}


def soak(*values, **options):
    return pytest.param(*values, **options, marks=pytest.mark.soak)


@pytest.fixture
def fit(train):
    """The callback alone, with no `ckpt_path`."""
    return lambda size=1, **arguments: train("lightning", size, **{"resumes": False, **arguments})


@pytest.fixture
def calm(fit, tmp_path):
    return lambda size=1, **arguments: fit(size, job="calm", folder=tmp_path / "calm", **arguments).ends_with(
        0
    )


def interrupted(fit, sizes, stops, **arguments):
    """The attempts of a job that is stopped in each of these steps, and then runs to its end."""
    return [
        fit(size, stop_in=stop, **arguments).ends_with(STOPPED if stop else 0)
        for size, stop in zip(sizes, (*stops, None), strict=True)
    ]


def notes_of(attempts, kind, rank=0):
    return [each for attempt in attempts for each in attempt.notes(kind, rank)]


def steps_of(attempts):
    return [step for attempt in attempts for step in samples_by_step(attempt).items()]


def refusal_of(attempt):
    """The one line that every rank fails with, before any step."""
    [error] = set(attempt.errors())
    assert error
    assert "\n" not in error
    assert not samples_by_step(attempt)
    return error


def steps_in(folder):
    return sorted(int(each.name.partition("-")[2]) for each in folder.glob("checkpoint-*"))


AT_ONE_SIZE = pytest.mark.parametrize(
    ("size", "stops", "arguments"),
    [
        pytest.param(
            2,
            (2, 8),
            {"model": "Busy", "data": "augmented", "options": {"val_check_interval": 2}},
            id="random numbers, hooks, a plateau and a new parameter group",
        ),
        pytest.param(1, (6, 14), {"data": "stream"}, id="a stream"),
        pytest.param(1, (3, 10), {"data": "several"}, id="several loaders"),
        pytest.param(1, (1, 9), {"model": "Manual"}, id="the module's own accumulation"),
        pytest.param(1, (8,), {"data": "endless", "options": {"limit_train_batches": 6}}, id="own state"),
        soak(2, (3, 6, 10), {"data": "stateful"}, id="a StatefulDataLoader on each rank"),
        soak(2, (3, 8), {"data": "stream", "workers": 2}, id="a stream with workers"),
        soak(1, (3, 6), {"model": "Busy", "data": "augmented", "workers": 2}, id="persistent workers"),
        soak(1, (3, 12), {"options": {"strategy": "auto"}}, id="a single device's shuffle"),
        soak(2, (3, 8), {"model": "Expert"}, id="a parameter for each rank"),
        soak(1, (8, 14), {"callbacks": ["averaging"]}, id="weight averaging"),
        soak(1, (7, 10), {"callbacks": ["accumulation"]}, id="a schedule of accumulation"),
        soak(
            1,
            (8, 14),
            {"data": "reloading", "options": {"reload_dataloaders_every_n_epochs": 2}},
            id="loaders that are built again",
        ),
        soak(
            1,
            (4, 9),
            {"model": "Busy", "options": {"val_check_interval": 4, "check_val_every_n_epoch": None}},
            id="validation across epochs",
        ),
    ],
)


@AT_ONE_SIZE
def test_at_one_size_a_resume_is_exact(fit, calm, size, stops, arguments):
    expected = calm(size, **arguments)
    attempts = interrupted(fit, [size] * (len(stops) + 1), stops, **arguments)
    for rank in range(size):
        for kind in ("samples", "hooks", "evaluated", "rate", "weights"):
            assert notes_of(attempts, kind, rank) == expected.notes(kind, rank), kind


@pytest.mark.soak
@AT_ONE_SIZE
def test_a_resume_from_a_snapshot_is_exact(fit, calm, pods, size, stops, arguments):
    arguments = {**arguments, "relay": {"snapshot_budget": 1, "save_every": None}}
    expected = calm(size, **arguments)
    for step in stops:
        fit(size, die_in=step + 1, env=pods, **arguments).ends_with(-signal.SIGKILL)
    last = fit(size, env=pods, **arguments).ends_with(0)
    assert "a snapshot in memory" in last.log()
    for rank in range(size):
        assert last.notes("weights", rank) == expected.notes("weights", rank)


@pytest.mark.parametrize(
    ("sizes", "arguments"),
    [
        pytest.param((2, 3, 1), {"model": "Measured", "batch": 4}, id="a fixed batch size, and metrics"),
        pytest.param(
            (2, 1, 2), {"model": "Sharded", "options": {"strategy": "fsdp2"}}, id="sharded with fully_shard"
        ),
        soak((1, 2, 1), {"options": {"strategy": "auto"}}, id="begun on a single device"),
        soak((2, 1, 2), {"options": {"strategy": "auto"}}, id="through a single device"),
        soak((3, 2, 1), {"data": "weighted"}, id="the script's sampler, and padding"),
    ],
)
def test_at_another_size_each_step_has_the_same_samples(fit, calm, sizes, arguments):
    expected = calm(sizes[0], **arguments)
    attempts = interrupted(fit, sizes, (2, 8), env=ELASTIC, **arguments)
    assert steps_of(attempts) == steps_of([expected])
    assert attempts[-1].notes("weights")[0] == pytest.approx(expected.notes("weights")[0], abs=1e-5)
    for found, wanted in zip(notes_of(attempts, "hooks"), expected.notes("hooks"), strict=True):
        assert found == pytest.approx(wanted)


@pytest.mark.soak
def test_a_script_may_make_up_for_the_size_by_accumulating(fit, calm):
    first = fit(2, batch=4, stop_in=2).ends_with(STOPPED)
    second = fit(1, batch=4, options={"accumulate_grad_batches": 2}).ends_with(0)
    assert steps_of([first, second]) == steps_of([calm(2, batch=4)])
    assert {len(samples) for _, samples in second.notes("samples")} == {4}


def test_a_new_runs_batch_size_takes_effect_and_repeats_no_sample(fit):
    arguments = {"job": "b", "batch": 5, "options": {"max_epochs": 1}}
    first = fit(stop_in=2).ends_with(STOPPED)
    rest = interrupted(fit, (1, 1), (3,), **arguments)
    batches = [samples for _, samples in steps_of([first, *rest])]
    assert [len(each) for each in batches] == [8, 8, 4, 5, 5, 5, 5, 4]
    assert sorted(each for batch in batches for each in batch) == list(range(SAMPLES))


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param({"data": "stream"}, id="a stream"),
        soak({"data": "several"}, id="several loaders"),
        soak({"model": "Expert"}, id="a parameter for each rank"),
        soak({"options": {"strategy": "deepspeed"}}, id="DeepSpeed"),
    ],
)
def test_a_resize_that_cannot_be_exact_is_refused(fit, arguments):
    fit(2, stop_in=2, **arguments).ends_with(STOPPED)
    assert "run it with 2 ranks" in refusal_of(fit(1, **arguments))


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"env": ELASTIC, "data": "stream"}, "fixed number of workers"),
        ({"env": ELASTIC, "model": "Expert"}, "its own line.bias"),
        ({"env": ELASTIC, "options": {"strategy": "deepspeed"}}, "DeepSpeed cannot load"),
        ({"options": {"strategy": "async"}}, "leave that plugin out"),
        ({"without": "_last_train_dl_reload_epoch"}, "install a version from 2.5"),
    ],
)
def test_what_could_not_resume_is_refused_on_entry(fit, arguments, advice):
    assert advice in refusal_of(fit(**arguments))


def test_early_stopping_and_the_best_model_stand(fit, tmp_path):
    # With a logger, ModelCheckpoint's directory is a new one in each attempt.
    options = {
        "max_epochs": 9,
        "logger": True,
        "enable_checkpointing": True,
        "default_root_dir": tmp_path / "pod",
    }
    arguments = {"model": "Overfitting", "callbacks": ["early stopping", "best"], "options": options}
    fit(stop_in=20, **arguments).ends_with(STOPPED)
    assert fit(stop_in=24, **arguments).ends_with(STOPPED).notes("evaluated") == [24]
    shutil.rmtree(tmp_path / "pod")
    last = fit(**arguments).ends_with(0)
    assert (steps_of([last]), last.notes("steps"), last.notes("best")) == ([], [24], [[0.0, 12]])


def test_the_released_callbacks_checkpoint_keeps_its_order(fit, folder):
    shutil.copytree(RELEASED / "checkpoint-8", folder / "checkpoint-8")
    expected = json.loads((RELEASED / "result.json").read_text())
    attempts = interrupted(fit, (2, 1), (10,))
    assert {str(step): samples for step, samples in steps_of(attempts)} == expected["samples"]
    assert attempts[-1].notes("weights")[0] == pytest.approx(expected["weights"], abs=1e-5)


def test_the_callback_alone_resumes_lightning_cli(train, tmp_path, folder):
    expected = train("lightning", entry="cli", job="calm", folder=tmp_path / "calm").ends_with(0)
    arguments = {"entry": "cli", "env": {"TORCHRELAY_JOB": "team/digits"}}
    first = train("lightning", stop_in=8, **arguments).ends_with(STOPPED)
    second = train("lightning", **arguments).ends_with(0)
    assert f"resuming from step 8: {folder}/checkpoint-8, saved by job team/digits" in second.log()
    assert steps_of([first, second]) == steps_of([expected])
    assert second.notes("weights") == expected.notes("weights")


def test_the_options_choose_the_checkpoint_until_the_run_has_its_own(fit, folder):
    fit(relay={"keep": 1, "keep_every": 7}).ends_with(0)
    assert steps_in(folder) == [7, 14, 18]
    back = interrupted(fit, (1, 1), (9,), job="b", relay={"resume_from": 7})
    assert [step for step, _ in steps_of(back)] == list(range(8, 19))
    anew = interrupted(fit, (1, 1), (2,), job="c", relay={"fresh": True})
    assert [step for step, _ in steps_of(anew)] == list(range(1, 19))


@pytest.mark.soak
def test_a_ckpt_path_begins_a_run_and_a_restart_does_not_go_back_to_it(fit, tmp_path):
    options = {"enable_checkpointing": True, "default_root_dir": tmp_path / "own", "max_epochs": 1}
    fit(options=options).ends_with(0)
    path = tmp_path / "own/checkpoints/epoch=0-step=6.ckpt"
    fit(job="b", stop_in=14).ends_with(STOPPED)
    attempts = interrupted(fit, (1, 1), (8,), job="c", ckpt_path=path)
    assert f"resuming from step 6: {path}" in attempts[0].log()
    assert [step for step, _ in steps_of(attempts)] == list(range(7, 19))


def test_a_new_runs_rate_takes_effect_and_an_idle_run_is_refused(fit):
    fit(stop_in=8, argv=["0.05"]).ends_with(STOPPED)
    attempts = interrupted(fit, (1, 1), (10,), job="b", rate=0.2, argv=["0.2"])
    assert "optimizer's lr is now 0.2, and was 0.05" in attempts[0].log()
    assert notes_of(attempts, "rate") == pytest.approx([0.1] * 4 + [0.05] * 6)
    assert "--fresh" in refusal_of(fit(job="c", rate=0.2, argv=["other"]))
    longer = fit(job="d", rate=0.2, argv=["longer"], options={"max_epochs": 4}).ends_with(0)
    assert longer.notes("rate") == pytest.approx([0.025] * 6)


@pytest.mark.parametrize(
    ("short", "long", "data"),
    [
        pytest.param({"max_steps": 8}, {"max_steps": 14}, "stream", id="from inside an epoch"),
        soak({"max_epochs": 1}, {"max_epochs": 3}, "stream", id="from an epoch's end"),
        soak(
            {"max_epochs": 1, "limit_train_batches": 6}, {"limit_train_batches": 6}, "endless", id="own state"
        ),
    ],
)
def test_a_longer_run_goes_on_with_the_data(fit, calm, short, long, data):
    attempts = [
        fit(job=job, data=data, options=each).ends_with(0) for job, each in (("a", short), ("b", long))
    ]
    expected = calm(data=data, options=long)
    assert steps_of(attempts) == steps_of([expected])
    assert attempts[-1].notes("weights") == expected.notes("weights")


def test_parameters_that_are_not_finite_are_never_committed(fit, folder):
    [error] = fit(model="Diverging", relay={"save_every": 3}).errors()
    assert error.startswith("Diverged: line.weight is not finite at step 9")
    assert steps_in(folder) == [3, 6]


@pytest.mark.soak
def test_each_fit_of_a_script_resumes_its_own_training(train, tmp_path):
    expected = train("lightning", entry="twice", job="calm", folder=tmp_path / "calm").ends_with(0)
    first = train("lightning", entry="twice", stop_in=8).ends_with(STOPPED)
    second = train("lightning", entry="twice").ends_with(0)
    assert notes_of([first, second], "samples") == expected.notes("samples")
    assert second.notes("last") == ["checkpoint-6/lightning.ckpt", "fit-2/checkpoint-12/lightning.ckpt"]
    assert second.notes("weights") == expected.notes("weights")


@pytest.mark.soak
@pytest.mark.parametrize("finder", [{"tunes": True}, {"callbacks": ["finder"]}], ids=["Tuner", "callback"])
def test_finding_a_rate_neither_saves_nor_disturbs_a_resume(fit, calm, tmp_path, finder):
    arguments = {**finder, "options": {"default_root_dir": tmp_path}}
    attempts = interrupted(fit, (1, 1), (8,), **arguments)
    assert attempts[-1].notes("weights") == calm(**arguments).notes("weights")


@pytest.mark.soak
def test_a_sharded_model_survives_a_kill_in_a_save(fit, calm):
    arguments = {"model": "Sharded", "options": {"strategy": "fsdp2"}}
    assert fit(2, die_saving=10, **arguments).exit_codes()[0] == -signal.SIGKILL
    second = fit(2, **arguments).ends_with(0)
    assert min(samples_by_step(second)) == 6
    assert second.notes("weights") == calm(2, **arguments).notes("weights")
