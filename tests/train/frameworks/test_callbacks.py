"""The callbacks in the real Trainers, on real ranks. An epoch has six steps, and every fifth is saved."""

import shutil
import signal

import pytest

from tests.support import until
from tests.train.frameworks.faults import EPOCHS, SAMPLES, samples_by_step
from tests.train.s3 import committed_in, path_at

pytestmark = pytest.mark.xdist_group("frameworks")  # One worker pays for the imports.

BOTH = pytest.mark.parametrize("framework", ["hf", "lightning"])
STOPPED = 143


def names_in(folder):
    return sorted(each.name for each in folder.iterdir() if not each.name.startswith("."))


def saved_step(attempt):
    [step] = {board.read().saved_step for board in attempt.progress}
    return step


@pytest.mark.parametrize(
    ("framework", "sizes", "arguments"),
    [
        pytest.param("hf", (2, 3, 1), {}, id="hf, at a size that does not divide the batch"),
        pytest.param(
            "hf",
            (2, 1, 2),
            {"options": {"dataloader_drop_last": True, "max_steps": 14}},
            id="hf, dropping the last batch and ending inside an epoch",
        ),
        pytest.param("lightning", (2, 1, 2), {"workers": 1}, id="lightning, with loader workers"),
        pytest.param(
            "lightning",
            (1, 2, 1),
            {"options": {"accumulate_grad_batches": 2, "max_epochs": -1, "max_steps": 16}},
            id="lightning, accumulating and ending inside an epoch",
        ),
    ],
)
def test_stops_and_resizes_change_nothing(train, folder, tmp_path, framework, sizes, arguments):
    calm = train(framework, sizes[0], job="calm", folder=tmp_path / "calm", **arguments).ends_with(0)
    expected, epoch = samples_by_step(calm), calm.notes("evaluated")[0]
    if not arguments.get("options"):
        assert sorted(sum(expected.values(), [])) == sorted([*range(SAMPLES)] * EPOCHS)  # noqa: RUF017
    assert set(calm.notes("phase")) == {"eval"}

    attempts, done = [], 0
    for size, stop_in in zip(sizes, (2, epoch + 2, None), strict=True):
        attempt = train(framework, size, stop_in=stop_in, **arguments).ends_with(STOPPED if stop_in else 0)
        # No step is lost or done twice, and each has the samples of the calm training.
        assert samples_by_step(attempt) == {n: expected[n] for n in range(done + 1, saved_step(attempt) + 1)}
        done = saved_step(attempt)
        attempts.append(attempt)
    assert done == max(expected)
    assert [step for each in attempts for step in each.notes("evaluated")] == calm.notes("evaluated")
    assert attempts[-1].notes("weights")[0] == pytest.approx(calm.notes("weights")[0], abs=1e-5)
    assert len(names_in(folder)) == 2

    again = train(framework, **arguments).ends_with(0)
    assert (samples_by_step(again), again.notes("weights")) == ({}, attempts[-1].notes("weights"))


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("hf", {}),
        ("lightning", {}),
        pytest.param("lightning", {"max_epochs": -1, "max_steps": 18}, id="lightning, counting steps"),
    ],
)
def test_a_stop_in_an_epochs_last_step_waits_for_its_evaluation(train, tmp_path, framework, options):
    arguments = {"options": options, "relay": {"global_batch": 8} if framework == "hf" else {}}
    calm = train(framework, job="calm", folder=tmp_path / "calm", **arguments).ends_with(0)
    first = train(framework, stop_in=6, **arguments).ends_with(STOPPED)
    assert (saved_step(first), first.notes("evaluated")) == (6, [6])
    second = train(framework, **arguments).ends_with(0)
    assert samples_by_step(first) | samples_by_step(second) == samples_by_step(calm)
    assert (second.notes("evaluated"), second.notes("weights")) == ([12, 18], calm.notes("weights"))


@BOTH
def test_a_killed_or_damaged_save_is_passed_over(train, folder, framework):
    assert train(framework, 2, die_saving=15).exit_codes()[0] == -signal.SIGKILL
    assert names_in(folder) == ["checkpoint-10", "checkpoint-5"]
    largest = max((folder / "checkpoint-10").iterdir(), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1])

    second = train(framework).ends_with(0)
    assert min(samples_by_step(second)) == 6
    assert f"damaged checkpoint {folder}/checkpoint-10: {largest.name} has changed" in second.log()
    assert names_in(folder) == ["checkpoint-15", "checkpoint-18"]


@BOTH
def test_an_older_attempt_cannot_commit_over_a_newer_one(train, folder, tmp_path, framework):
    older = train(framework, pause_saving=10, gate=tmp_path / "gate")
    until(lambda: older.notes("paused"), "the save to begin")
    train(framework, stop_in=7).ends_with(STOPPED)
    (tmp_path / "gate").touch()
    assert older.errors()[0].startswith("Superseded")
    assert names_in(folder) == ["checkpoint-5", "checkpoint-7"]


@BOTH
def test_the_last_checkpoint_is_the_last_saved_and_not_the_furthest(train, folder, framework):
    train(framework, stop_in=9).ends_with(STOPPED)
    anew = train(framework, resumes=False, env={"TORCHRELAY_FRESH": 1}, job="b", stop_in=2).ends_with(STOPPED)
    assert "resuming" not in anew.log()
    assert min(samples_by_step(train(framework, stop_in=3).ends_with(STOPPED))) == 3


def test_lightning_keeps_its_place_in_the_data_when_the_global_batch_changes(train):
    first = train("lightning", 2, batch=4, stop_in=2).ends_with(STOPPED)
    second = train("lightning", 1, batch=4, options={"max_epochs": 1}).ends_with(0)
    seen = [n for each in (first, second) for samples in samples_by_step(each).values() for n in samples]
    assert sorted(seen) == list(range(SAMPLES))


def test_lightnings_own_checkpoints_go_on_beside_the_callbacks(train, folder, tmp_path):
    options = {"enable_checkpointing": True, "default_root_dir": tmp_path / "own"}
    train("lightning", stop_in=6, options=options).ends_with(STOPPED)
    assert names_in(tmp_path / "own/checkpoints") == ["epoch=0-step=6.ckpt"]
    assert names_in(folder) == ["checkpoint-5", "checkpoint-6"]


def test_lightning_saves_by_rank_0s_clock(train, folder):
    train("lightning", 2, relay={"save_every": "1ms", "keep": 99}, options={"max_epochs": 1}).ends_with(0)
    assert len(names_in(folder)) > 1


@BOTH
def test_checkpoints_from_before_the_callback_are_resumed_if_whole(train, folder, framework):
    train(framework, stop_in=8).ends_with(STOPPED)
    for record in folder.glob("*/torchrelay.json"):
        record.unlink()
    if framework == "hf":
        (folder / "checkpoint-8/trainer_state.json").write_text('{"global')
    else:
        for step in (5, 8):
            (folder / f"checkpoint-{step}/lightning.ckpt").rename(folder / f"step={step}.ckpt")
        (folder / "step=8.ckpt").write_bytes((folder / "step=8.ckpt").read_bytes()[:-100])
    assert min(samples_by_step(train(framework, stop_in=7).ends_with(STOPPED))) == 6


@pytest.mark.parametrize(
    ("framework", "size", "arguments", "advice"),
    [
        ("hf", 1, {"is_late": True}, "pass it in Trainer(callbacks="),
        ("hf", 1, {"options": {"save_only_model": True}}, "turn it off"),
        ("hf", 2, {"relay": {"global_batch": 1}}, "use fewer workers"),
        ("lightning", 2, {"options": {"num_nodes": 1, "strategy": "auto"}}, "topology()"),
        ("lightning", 2, {"env": {"LOCAL_WORLD_SIZE": None}, "options": {"strategy": "auto"}}, "torchrun"),
        ("lightning", 1, {"env": {"TORCHRELAY_DURABLE": "/data"}}, "would die with the pod"),
        ("lightning", 1, {"folder": None}, "--output"),
    ],
)
def test_what_cannot_work_is_refused_before_a_step(train, framework, size, arguments, advice):
    attempt = train(framework, size, **arguments)
    assert all(advice in error and "\n" not in error for error in attempt.errors()), attempt.errors()
    assert not samples_by_step(attempt)


def test_the_jobs_output_is_the_default_folder(train, tmp_path):
    arguments = {"folder": None, "env": {"TORCHRELAY_OUTPUT": tmp_path / "output"}}
    train("lightning", stop_in=2, **arguments).ends_with(STOPPED)
    assert min(samples_by_step(train("lightning", stop_in=3, **arguments).ends_with(STOPPED))) == 3
    assert names_in(tmp_path / "output") == ["checkpoint-2", "checkpoint-3"]


@pytest.mark.parametrize("framework", [pytest.param("hf", marks=pytest.mark.soak), "lightning"])
def test_a_bucket_through_a_stop_a_resize_a_kill_and_damage(train, s3, tmp_path, framework):
    url = f"{s3.new_bucket()}/run"
    arguments = {"folder": url, **({"output_dir": tmp_path / "local"} if framework == "hf" else {})}
    calm = train(framework, 2, job="calm").ends_with(0)

    first = train(framework, 2, stop_in=7, **arguments).ends_with(STOPPED)
    assert train(framework, die_saving=10, **arguments).exit_codes() == [-signal.SIGKILL]
    newest, _ = committed_in(path_at(url))
    assert newest.step == saved_step(first)
    assert first.progress[0].read().saved_place.startswith(f"{url}/{newest}")

    shutil.rmtree(next(tmp_path.glob("torchrelay-*")))  # As in a new pod.
    (path_at(url) / str(newest) / "torchrelay.json").write_bytes(b"{}")
    last = train(framework, 2, **arguments).ends_with(0)
    assert f"damaged checkpoint {url}/{newest}" in last.log()
    assert min(samples_by_step(last)) == 6
    assert last.notes("weights")[0] == pytest.approx(calm.notes("weights")[0], abs=1e-5)
    assert [name.step for name in committed_in(path_at(url))] == [18, 15]
    assert [each.name for each in tmp_path.glob("torchrelay-*/**/*")] == ["lock"]
