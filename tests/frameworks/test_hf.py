"""The Hugging Face callback on real ranks. An epoch has six steps, and every fifth is saved."""

import json

import pytest

from tests.frameworks.faults import samples_by_step
from tests.frameworks.test_callbacks import STOPPED, names_in, saved_step

pytestmark = pytest.mark.xdist_group("frameworks")


def test_hugging_face_resumes_a_stream_at_any_size(train):
    arguments = {"streams": True, "options": {"max_steps": 5, "dataloader_num_workers": 1}}
    first = train("hf", 2, stop_in=2, **arguments).ends_with(STOPPED)
    second = train("hf", 3, **arguments).ends_with(0)
    steps = [*samples_by_step(first).items(), *samples_by_step(second).items()]
    assert steps == [(step + 1, list(range(8 * step, 8 * step + 8))) for step in range(5)]


def test_hugging_faces_best_checkpoint_stays_and_is_loaded(train, folder):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    options = best | {"save_strategy": "epoch", "learning_rate": 0.005}
    first = train("hf", 2, options=options, stop_in=8).ends_with(STOPPED)
    state = json.loads((folder / f"checkpoint-{saved_step(first)}/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == f"{folder}/checkpoint-6"
    assert train("hf", options=options).ends_with(0).notes("best") == [f"{folder}/checkpoint-6"]
    assert names_in(folder) == ["checkpoint-18", "checkpoint-6"]


def test_hugging_face_refuses_another_global_batch_than_the_checkpoints(train):
    train("hf", stop_in=2).ends_with(STOPPED)
    assert "was trained with 4" in train("hf", relay={"global_batch": 6}).errors()[0]
