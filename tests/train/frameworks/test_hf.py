"""The Hugging Face callback on real ranks. An epoch has six steps, and every fifth is saved."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.train.frameworks.faults import samples_by_step
from tests.train.frameworks.test_callbacks import STOPPED, names_in, saved_step

pytestmark = pytest.mark.xdist_group("frameworks")

RELEASED = Path(__file__).with_name("released_hf")
ELASTIC = {"TORCHRELAY_ELASTIC": 1}
BATCH = {"global_batch": 8}
WORSENING = {"metric_for_best_model": "loss", "greater_is_better": True, "learning_rate": 0.005}
BEST = WORSENING | {"load_best_model_at_end": True}
STREAMING = {"max_steps": 14, "eval_strategy": "no"}
WORKERS = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}


def case(name, *values, soak=False):
    return pytest.param(*values, id=name, marks=[pytest.mark.soak] if soak else [])


def interrupt(train, sizes, stops, script="hf", **arguments):
    """Return the attempts of a training that is stopped in each of those steps."""
    return [
        train(script, size, stop_in=stop, **arguments).ends_with(STOPPED if stop else 0)
        for size, stop in zip(sizes, (*stops, None), strict=True)
    ]


def steps_of(*attempts):
    return [(step, set(samples)) for each in attempts for step, samples in samples_by_step(each).items()]


def assert_refused(attempt, advice):
    assert all(advice in error and "\n" not in error for error in attempt.errors()), attempt.errors()
    assert not samples_by_step(attempt)


AT_ONE_SIZE = pytest.mark.parametrize(
    ("size", "arguments"),
    [
        case("augmentation", 2, {"data": "augmented", "options": {"eval_on_start": True}}),
        case("a callback that acts at each epoch's start", 1, {"callbacks": ["meddling"]}),
        case("a stream, into its third pass", 1, {"data": "shuffling stream", "options": STREAMING}),
        case("a loader of the script's own", 1, {"kind": "own loader", "data": "augmented"}),
        case("a Trainer with state of its own", 1, {"kind": "averaging"}),
        case("persistent workers", 1, {"data": "augmented", "options": WORKERS}, soak=True),
        case("three ranks", 3, {"relay": BATCH}, soak=True),
        case(
            "a rate that follows the evaluations",
            1,
            {"options": WORSENING | {"lr_scheduler_type": "reduce_lr_on_plateau"}},
            soak=True,
        ),
        case(
            "a dispatched stream",
            2,
            {"data": "hub stream", "options": STREAMING | {"accelerator_config": {"dispatch_batches": True}}},
            soak=True,
        ),
        case(
            "a stream that Accelerate shards, and that ends inside an accumulation",
            2,
            {
                "data": "hub stream",
                "options": STREAMING
                | {"accelerator_config": {"dispatch_batches": False}, "gradient_accumulation_steps": 4},
            },
            soak=True,
        ),
        case(
            "a sampler with a generator of its own",
            2,
            {"options": {"accelerator_config": {"use_seedable_sampler": False}}},
            soak=True,
        ),
    ],
)


@AT_ONE_SIZE
def test_at_one_size_stops_change_no_bit(train, tmp_path, size, arguments):
    options = {"logging_steps": 4, **arguments.get("options", {})}
    arguments = {"relay": BATCH if size == 1 else {}, **arguments, "options": options}
    arguments |= {"noise": 0.3, "resumes": False}
    calm = train("hf", size, job="calm", folder=tmp_path / "calm", **arguments).ends_with(0)
    attempts = interrupt(train, [size] * 4, (3, 6, 9), **arguments)
    assert steps_of(*attempts) == steps_of(calm)
    assert [step for each in attempts for step in each.notes("evaluated")] == calm.notes("evaluated")
    for kind in ("weights", "end", "loss", "epochs"):
        assert attempts[-1].notes(kind) == calm.notes(kind)


@pytest.mark.soak
@AT_ONE_SIZE
def test_crashes_that_resume_from_snapshots_change_no_bit(train, tmp_path, pods, size, arguments):
    options = {"logging_steps": 4, "save_steps": 99, **arguments.get("options", {})}
    relay = {"snapshot_budget": 1, **arguments.get("relay", BATCH if size == 1 else {})}
    arguments = {**arguments, "options": options, "relay": relay, "noise": 0.3, "resumes": False}
    calm = train("hf", size, job="calm", folder=tmp_path / "calm", **arguments).ends_with(0)
    for step in (4, 7, 11):
        train("hf", size, die_in=step, env=pods, **arguments).ends_with(-signal.SIGKILL)
    last = train("hf", size, env=pods, **arguments).ends_with(0)
    assert "a snapshot in memory" in last.log()
    for kind in ("weights", "end", "loss", "epochs"):
        assert last.notes(kind) == calm.notes(kind)


@pytest.mark.parametrize(
    "arguments",
    [
        case("a mean loss, in unequal pieces", {"has_mean_loss": True}),
        case("a shuffled stream", {"data": "hub stream", "options": STREAMING}),
        case("grouping by length", {"kind": "grouping"}, soak=True),
        case("a stream with workers", {"data": "stream", "options": STREAMING | WORKERS}, soak=True),
        case("split_batches", {"options": {"accelerator_config": {"split_batches": True}}}, soak=True),
        case(
            "a loss over each rank's items", {"options": {"average_tokens_across_devices": False}}, soak=True
        ),
    ],
)
def test_resizes_change_no_steps_samples_or_gradient(train, tmp_path, arguments):
    """A batch of 7 leaves 2 samples for an epoch's last step, so that the third rank has to repeat one."""
    options = {"optim": "sgd", "max_grad_norm": 0, "max_steps": 14, **arguments.get("options", {})}
    arguments = {**arguments, "relay": {"global_batch": 7}, "options": options, "env": ELASTIC}
    calm = train("hf", job="calm", folder=tmp_path / "calm", **arguments).ends_with(0)
    attempts = interrupt(train, (1, 3, 1), (2, 9), **arguments)
    assert steps_of(*attempts) == steps_of(calm)
    assert attempts[-1].notes("weights")[0] == pytest.approx(calm.notes("weights")[0], abs=1e-6)
    assert attempts[-1].notes("loss") == pytest.approx(calm.notes("loss"), rel=0.2)


def test_a_periodic_save_in_an_epochs_last_step_follows_its_evaluation(train, folder):
    first = train("hf", relay=BATCH, options={"save_steps": 6}, die_saving=12)
    assert first.exit_codes() == [-signal.SIGKILL]
    state = json.loads((folder / "checkpoint-6/trainer_state.json").read_text())
    assert [each["step"] for each in state["log_history"] if "eval_loss" in each] == [6]


def test_early_stopping_keeps_its_count_and_its_decision(train, folder):
    options = BEST | {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "save_total_limit": 1}
    arguments = {"options": options, "callbacks": ["early stopping"]}
    _, last = interrupt(train, (1, 1), (9,), **arguments)
    assert last.notes("end")[0]["step"] == 12
    assert names_in(folder) == ["checkpoint-12", "checkpoint-4"]
    for job in ("job-a", "namesake"):
        again = train("hf", job=job, **arguments).ends_with(0)
        assert (steps_of(again), again.notes("evaluated")) == ([], [])
        assert (again.notes("weights"), again.notes("loss")) == (last.notes("weights"), last.notes("loss"))


def test_the_best_checkpoint_stays_and_is_loaded(train, folder):
    options = BEST | {"save_strategy": "epoch"}
    first = train("hf", 2, options=options, stop_in=8).ends_with(STOPPED)
    state = json.loads((folder / f"checkpoint-{saved_step(first)}/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == f"{folder}/checkpoint-6"
    assert train("hf", options=options).ends_with(0).notes("best") == [f"{folder}/checkpoint-6"]
    assert names_in(folder) == ["checkpoint-18", "checkpoint-6"]


def test_a_stop_saves_though_only_the_best_is_to_be_saved(train):
    options = WORSENING | {"save_strategy": "best", "eval_strategy": "steps", "eval_steps": 1}
    assert saved_step(train("hf", options=options, stop_in=3).ends_with(STOPPED)) == 3


def test_milestones_stay_and_a_new_run_starts_where_it_is_told(train, folder):
    env = {"TORCHRELAY_JOB": "team/first"}
    train("hf", relay=BATCH | {"keep_every": 7}, env=env).ends_with(0)
    assert names_in(folder) == ["checkpoint-14", "checkpoint-15", "checkpoint-18", "checkpoint-7"]
    back = train("hf", job="b", relay={"resume_from": 7}, env=env, stop_in=8).ends_with(STOPPED)
    assert f"resuming from step 7: {folder}/checkpoint-7, saved by job team/first" in back.log()
    assert list(samples_by_step(back)) == [8]
    for step in (1, 2):  # A restart goes on from the run's own checkpoint.
        anew = train("hf", job="c", relay={"fresh": True}, env=env, stop_in=step).ends_with(STOPPED)
        assert list(samples_by_step(anew)) == [step]


def test_a_new_run_takes_its_own_rate_and_schedule(train, folder):
    train("hf", options={"max_steps": 4}).ends_with(0)
    assert_refused(train("hf", job="b", options={"max_steps": 4, "learning_rate": 0.01}), "use --fresh")
    assert_refused(train("hf", job="c", options={"max_steps": 8, "optim": "adafactor"}), "use --fresh")
    longer = train("hf", job="d", options={"max_steps": 8, "learning_rate": 0.01, "save_steps": 7}).ends_with(
        0
    )
    assert longer.notes("rate") == pytest.approx([0.01 * (8 - done) / 8 for done in range(4, 8)])
    assert "lr is now 0.01, and was 0.05" in longer.log()
    assert names_in(folder) == ["checkpoint-7", "checkpoint-8"]


def test_parameters_that_are_not_finite_on_one_rank_are_not_committed(train, folder):
    attempt = train("hf", 2, callbacks=["poisoning"], options={"save_steps": 1})
    assert all(error.startswith("Diverged: line.bias is not finite at step 7") for error in attempt.errors())
    assert names_in(folder) == ["checkpoint-5", "checkpoint-6"]


def test_a_released_checkpoint_goes_on_in_its_order(train, folder):
    shutil.copytree(RELEASED / "checkpoint-8", folder / "checkpoint-8")
    result = json.loads((RELEASED / "result.json").read_text())
    attempts = interrupt(train, (1, 2), (10,))
    assert steps_of(*attempts) == [(int(step), set(samples)) for step, samples in result["samples"].items()]
    assert attempts[-1].notes("weights")[0] == pytest.approx(result["weights"], abs=1e-5)


@pytest.mark.parametrize("step", [1, 2])
def test_another_order_than_the_checkpoints_is_refused(train, step):
    train("hf", stop_in=step).ends_with(STOPPED)
    assert_refused(
        train("hf", job="b", options={"seed": 7}), "cannot be resumed where the checkpoint left it"
    )


def test_another_global_batch_than_the_checkpoints_is_refused(train, folder):
    train("hf", stop_in=2).ends_with(STOPPED)
    assert_refused(train("hf", relay={"global_batch": 6}), "was trained with 4")
    for name in ("torchrelay.json", "torchrelay_state_0.pt"):  # As the Trainer writes it by itself.
        (folder / "checkpoint-2" / name).unlink()
    assert_refused(train("hf", options={"per_device_train_batch_size": 11}), "give its global_batch")


@pytest.mark.parametrize(
    ("size", "arguments", "advice"),
    [
        (
            1,
            {"missing": "_load_rng_state"},
            "has no _load_rng_state: use the training loop of transformers 4.57",
        ),
        (1, {"kind": "own loader", "env": ELASTIC}, "give it a fixed number of workers"),
        (
            1,
            {"kind": "own loader", "relay": {"global_batch": 6}},
            "needs batches of 3, but this loader's have 4",
        ),
        (2, {"data": "sharded stream", "options": STREAMING}, "the stream gives each rank other samples"),
    ],
)
def test_what_could_not_resume_is_refused_on_entry(train, size, arguments, advice):
    assert_refused(train("hf", size, **arguments), advice)


def test_ranks_on_cpus_never_train_alone(train):
    """Without `use_cpu`, an old Accelerate joins them all the same, and a new one does not."""
    attempt = train("hf", 2, options={"use_cpu": False, "max_steps": 1})
    if any(attempt.errors()):
        assert_refused(attempt, "set use_cpu=True")
    else:
        assert len(set(samples_by_step(attempt)[1])) == 8


def test_a_trainer_can_gather_unequal_pieces(train):
    attempt = train("hf", 2, kind="gathering", relay={"global_batch": 7}, options={"max_steps": 1})
    [(step, gathered)] = attempt.ends_with(0).notes("gathered")
    assert sorted(gathered) == samples_by_step(attempt)[step]


def test_a_scripts_second_training_has_a_folder_of_its_own(train, folder, tmp_path):
    arguments = {"options": {"max_steps": 3}, "second_training": {}, "noise": 0.3}
    calm = train("hf", job="calm", folder=tmp_path / "calm", **arguments).ends_with(0)
    first = train("hf", **arguments | {"second_training": {"stop_in": 2}}).ends_with(STOPPED)
    second = train("hf", **arguments).ends_with(0)
    assert first.notes("samples") + second.notes("samples") == calm.notes("samples")
    assert second.notes("weights") == calm.notes("weights")
    assert names_in(folder / "train-2") == ["checkpoint-2", "checkpoint-3"]


@pytest.mark.parametrize(
    ("method", "size", "options"),
    [
        case("LoRA", "lora", 1, {}),
        case("LoRA and a part of the base model", "lora_and_more", 1, {}),
        case("GRPO, between two uses of its completions", "grpo", 1, {"num_iterations": 2}),
        case("LoRA on two ranks", "lora", 2, {"gradient_accumulation_steps": 2}, soak=True),
        case(
            "GRPO on two ranks",
            "grpo",
            2,
            {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2},
            soak=True,
        ),
    ],
)
def test_a_language_model_resumes_exactly(train, tmp_path, method, size, options):
    arguments = {"method": method, "options": options}
    calm = train("hf_llama", size, job="calm", folder=tmp_path / "calm", **arguments).ends_with(0)
    attempts = interrupt(train, [size] * 3, (3, 5), "hf_llama", **arguments)
    assert steps_of(*attempts) == steps_of(calm)
    assert attempts[-1].notes("weights") == calm.notes("weights")


@pytest.mark.soak
@pytest.mark.parametrize(("size", "tolerance"), [(2, 0), (3, 1e-5)])
def test_fsdp_resumes_after_a_stop_and_a_kill(train, tmp_path, size, tolerance):
    arguments = {"method": "fsdp", "options": {"save_steps": 3}}
    calm = train("hf_llama", 2, job="calm", folder=tmp_path / "calm", **arguments).ends_with(0)
    train("hf_llama", 2, stop_in=1, **arguments).ends_with(STOPPED)
    assert train("hf_llama", 2, die_saving=6, **arguments).exit_codes()[0] == -signal.SIGKILL
    last = train("hf_llama", size, **arguments).ends_with(0)
    assert (steps_of(last), last.notes("is sharded")) == (steps_of(calm)[3:], [True])
    assert last.notes("weights")[0] == pytest.approx(calm.notes("weights")[0], abs=tolerance, rel=0)


def test_grpo_is_refused_at_another_size(train):
    assert_refused(train("hf_llama", method="grpo", env=ELASTIC), "cannot be elastic")
    train("hf_llama", method="grpo", stop_in=1).ends_with(STOPPED)
    assert_refused(train("hf_llama", 2, method="grpo"), "saved by 1: resume with that many ranks")
