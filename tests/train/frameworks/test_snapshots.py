"""The callbacks' snapshots. An epoch has six steps, and every fifth is saved."""

import os
import shutil
import signal
import time
from functools import partial
from unittest import mock

import pytest
import torch

from tests.train.frameworks.faults import samples_by_step
from tests.train.frameworks.test_callbacks import BOTH, STOPPED, names_in, saved_step
from tests.train.snapshots.test_tier import FROM_MEMORY, in_memory, lose
from torchrelay.train.snapshots.frameworks import FrameworkSnapshots

pytestmark = pytest.mark.xdist_group("frameworks")

KILLED = -signal.SIGKILL


@pytest.fixture
def start(train, pods):
    """Starts an attempt that takes a snapshot after every step that is not saved."""

    def start(framework, size=2, *, relay=(), **arguments):
        return train(framework, size, env=pods, relay={"snapshot_budget": 1, **dict(relay)}, **arguments)

    return start


@BOTH
def test_crashes_and_a_lost_pod_cost_no_finished_step(train, start, memory, tmp_path, framework):
    arguments = {"noise": 0.3} if framework == "hf" else {"model": "Busy", "data": "augmented"}
    calm = train(framework, 2, job="calm", folder=tmp_path / "calm", **arguments).ends_with(0)
    start(framework, die_in=5, **arguments).ends_with(KILLED)
    second = start(framework, die_in=10, **arguments).ends_with(KILLED)
    assert FROM_MEMORY.format(4) in second.log()
    lose(memory, 0)
    last = start(framework, **arguments).ends_with(0)
    # The backup of step 9 may have been under way.
    assert min(samples_by_step(last)) in (9, 10)
    assert last.notes("weights") == calm.notes("weights")
    assert (in_memory(memory), list(memory.directory.iterdir())) == (0, [])


@BOTH
def test_a_snapshot_resumes_at_another_size_as_a_checkpoint_does(train, start, tmp_path, framework):
    start(framework, die_in=5).ends_with(KILLED)
    shrunk = start(framework, 1).ends_with(0)
    assert FROM_MEMORY.format(4) in shrunk.log()
    stored = partial(train, framework, job="stored", folder=tmp_path / "stored")
    assert saved_step(stored(2, relay={"keep_every": 4}, die_in=5).ends_with(KILLED)) == 4
    assert shrunk.notes("weights") == stored(1).ends_with(0).notes("weights")


@BOTH
def test_a_newer_checkpoint_in_storage_wins(start, framework):
    assert saved_step(start(framework, 1, stop_in=4).ends_with(STOPPED)) == 4
    second = start(framework, 1, die_in=6).ends_with(KILLED)
    assert (min(samples_by_step(second)), second.progress[0].read().from_snapshot) == (5, False)


def stop_at_once():
    start = FrameworkSnapshots.start
    FrameworkSnapshots.start = lambda *each, **options: (
        start(*each, **options),
        signal.raise_signal(signal.SIGTERM),
    )


@BOTH
def test_a_stop_straight_after_the_resume_saves_what_only_memory_had(start, folder, framework):
    start(framework, 1, die_in=4).ends_with(KILLED)
    assert saved_step(start(framework, 1, before=stop_at_once).ends_with(STOPPED)) == 4
    assert names_in(folder) == ["checkpoint-4"]


def failing_on_rank_0():
    """Its first write fails, while the other rank goes on to the framework's barrier."""
    save, errors = torch.save, [OSError("it is full")] * (os.environ["RANK"] == "0")

    def failing(value, *rest, **options):
        if errors and isinstance(value, dict) and ("state_dict" in value or "param_groups" in value):
            raise errors.pop()
        save(value, *rest, **options)

    torch.save = failing


def with_little_shared_memory():
    shutil.disk_usage = mock.Mock(return_value=mock.Mock(free=1))


@pytest.mark.parametrize(
    ("framework", "arguments", "reason"),
    [
        ("hf", {"before": failing_on_rank_0}, "OSError on rank 0: it is full"),
        ("lightning", {"before": failing_on_rank_0}, "OSError on rank 0: it is full"),
        ("hf", {"before": with_little_shared_memory}, "raise --share-memory"),
        ("lightning", {"model": "Sharded", "options": {"strategy": "fsdp2"}}, "a sharded model"),
    ],
)
def test_a_training_that_can_have_no_snapshots_goes_on_and_says_why(start, framework, arguments, reason):
    attempt = start(framework, **arguments).ends_with(0)
    [line] = (each for each in attempt.log().splitlines() if "no snapshots in memory" in each)
    assert line.endswith(reason)
    assert max(samples_by_step(attempt)) == 18


def with_a_save_that_rounds():
    """Like an export in half precision, which is harmless once the training is over."""
    import lightning
    import transformers

    def round_weights(model):
        for each in model.parameters():
            each.data = each.data.half().float()

    save_model = transformers.Trainer.save_model
    transformers.Trainer.save_model = lambda trainer, *rest, **options: (
        round_weights(trainer.model),
        save_model(trainer, *rest, **options),
    )
    lightning.LightningModule.on_save_checkpoint = lambda module, _: round_weights(module)


@pytest.mark.parametrize(
    ("framework", "arguments", "method"),
    [
        ("hf", {"options": {"save_strategy": "no"}}, "Trainer.save_model"),
        ("lightning", {"relay": {"save_every": None}}, "Model.on_save_checkpoint"),
    ],
)
def test_by_default_none_runs_the_scripts_own_save(train, pods, tmp_path, framework, arguments, method):
    start = partial(train, framework, before=with_a_save_that_rounds, **arguments)
    calm, attempt = start(job="calm", folder=tmp_path / "calm").ends_with(0), start(env=pods).ends_with(0)
    assert f"each would run {method}; " in attempt.log()
    assert attempt.notes("weights") == calm.notes("weights")


@BOTH
def test_by_default_a_standard_save_serves_as_a_snapshot(train, pods, framework):
    train(framework, env=pods, die_in=4).ends_with(KILLED)
    assert train(framework, env=pods, die_in=6).ends_with(KILLED).progress[0].read().from_snapshot


def an_hour_passes():
    clock, began = time.monotonic, iter(range(10**9))
    save = torch.save

    def jump(*arguments, **options):
        if not next(began):
            time.monotonic = lambda: clock() + 3600
        save(*arguments, **options)

    torch.save = jump


def test_crashes_do_not_put_off_lightnings_periodic_save(start, folder):
    start("lightning", 1, relay={"save_every": "2h"}, before=an_hour_passes, die_in=5).ends_with(KILLED)
    assert not names_in(folder)
    start("lightning", 1, relay={"save_every": "1h"}, die_in=9).ends_with(KILLED)
    assert names_in(folder) == ["checkpoint-5"]
