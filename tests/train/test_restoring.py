"""What was saved can be loaded, in place, and stands when the script gets back to where it was."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.train.scripts import assert_stops_change_nothing, dataset, network, weights_of
from torchrelay.protocol.checkpoints import checkpoints_in
from torchrelay.train import Session, SessionError


def learn(session, model, optimizer, stop):
    for _, inputs, _ in session.batches(dataset(), 15):
        stop()
        model.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


def changing_at_the_top(folder, stop):
    model, counts = network(0.5), {"epochs": 0}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
    with Session(folder, model=model, optimizer=optimizer, scheduler=scheduler, counts=counts) as session:
        optimizer.param_groups[0]["momentum"] *= 0.5
        for epoch in session.epochs(3):
            if epoch:
                scheduler.step()
            counts["epochs"] += 1
            model[0].weight.data.mul_(0.9)
            learn(session, model, optimizer, stop)
    return optimizer.param_groups[0]["lr"], counts["epochs"], weights_of(model)


def test_code_that_a_resume_runs_again_changes_nothing_twice(launch):
    assert assert_stops_change_nothing(launch, changing_at_the_top)[:2] == [0.025, 3]


def unfreezing(folder, stop, guarded):
    model = network(0.5)
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[3].parameters(), lr=0.01)
    with Session(folder, model=model, optimizer=optimizer) as session:
        for epoch in session.epochs(3):
            if (epoch >= 1 and len(optimizer.param_groups) == 1) if guarded else epoch == 1:
                optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.001})
                model[2].eval()
            learn(session, model, optimizer, stop)
    return [each["lr"] for each in optimizer.param_groups], weights_of(model)


@pytest.mark.parametrize("guarded", [False, True])
def test_an_optimizer_resumes_with_the_groups_that_it_gained(launch, guarded):
    assert assert_stops_change_nothing(launch, unfreezing, guarded=guarded)[0] == [0.01, 0.001]


def quantised_lora(folder, stop):
    import bitsandbytes
    import peft

    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(6, 64), bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4")).to("cpu")
    base.is_loaded_in_4bit = True
    assert "1.weight.absmax" in base.state_dict()
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["1"], lora_dropout=0.1))
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.01)
    with Session(folder, model=model, optimizer=optimizer) as session:
        learn(session, model, optimizer, stop)
    return [each.tolist() for each in trained]


def test_lora_on_a_four_bit_base_resumes(launch):
    assert_stops_change_nothing(launch, quantised_lora)


def test_frozen_parameters_are_written_twice_and_then_only_when_they_change(folder):
    def model_and_files():
        model = network()
        model[0].requires_grad_(False)
        return model, [next((folder / str(each)).glob("*frozen*")) for each in checkpoints_in(folder)[::-1]]

    model, _ = model_and_files()
    with Session(folder, model=model, save_every=1, keep=9) as session:
        for step in session.steps(7):
            model[0].bias.data += step == 5
    restored, files = model_and_files()
    inodes = [each.stat().st_ino for each in files]
    assert [inodes.index(each) for each in inodes[:6]] == [0, 1, 0, 1, 0, 5]
    assert not list(folder.glob(".claim-*/*frozen*"))

    with Session(folder, model=restored, resume_from=5) as session:
        assert weights_of(restored) == weights_of(network())
    with Session(folder, model=restored, resume_from=7):
        assert weights_of(restored) == weights_of(model) != weights_of(network())


def half_precision(folder, stop):
    model = network().bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    average = torch.optim.swa_utils.AveragedModel(model)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    with Session(folder, model=model, optimizer=optimizer, average=average, scaler=scaler) as session:
        for step in session.steps(5):
            stop()
            optimizer.zero_grad()
            loss = model(torch.randn(3, 6).bfloat16()).float().square().mean()
            scaler.scale(loss * (float("inf") if step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            average.update_parameters(model)
    return weights_of(average), scaler.get_scale()


def test_a_scalers_skipped_step_is_no_divergence_and_an_average_resumes(launch):
    assert_stops_change_nothing(launch, half_precision)


def measuring(folder, stop):
    from torchmetrics import CatMetric, MeanMetric

    model, mean, every = network(), MeanMetric(), CatMetric()
    model.register_buffer("calls", torch.zeros(()), persistent=False)
    with Session(folder, model=model, mean=mean, every=every) as session:
        for step in session.steps(4):
            stop()
            model.calls += 1
            mean.update(step)
            every.update(step)
    return model.calls.item(), mean.compute().item(), every.compute().tolist()


def test_metrics_and_non_persistent_buffers_resume(launch):
    assert assert_stops_change_nothing(launch, measuring) == [4, 1.5, [0, 1, 2, 3]]


def with_a_loop_of_its_own(folder, stop):
    torch.manual_seed(0)
    drawn = []
    with Session(folder, drawn=drawn) as session:
        while len(drawn) < 4:
            drawn.append(torch.rand(()).item())
            stop()
            session.save()
    return drawn


def test_a_script_with_none_of_the_sessions_loops_saves_when_it_asks(launch):
    assert_stops_change_nothing(launch, with_a_loop_of_its_own)


def compiled(folder, stop):
    model = torch.compile(network(), backend="eager")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with Session(folder, model=model, optimizer=optimizer) as session:
        learn(session, model, SimpleNamespace(step=torch.compile(optimizer.step, backend="eager")), stop)
    return weights_of(model)


def test_a_compiled_model_and_optimizer_resume(launch):
    assert_stops_change_nothing(launch, compiled)


def test_a_tensor_rate_and_the_optimizers_groups_are_restored_in_place(folder):
    for expected in (0.5, 0.25):
        model, rate = network(), torch.tensor(0.5)
        optimizer = torch.optim.Adam(model.parameters(), lr=rate)
        [group] = optimizer.param_groups
        with Session(folder, model=model, optimizer=optimizer) as session:
            assert optimizer.param_groups[0] is group
            assert group["lr"] is rate
            assert rate == expected
            for _ in session.steps(1):
                rate.mul_(0.5)


class Unloadable(nn.Linear):
    def _load_from_state_dict(self, *_):
        raise KeyError("scales")


class WriteOnly:
    def state_dict(self):
        return {"count": 1}

    def load_state_dict(self, state):
        self.count = state["counter"]


@pytest.mark.parametrize(
    "objects", [{"model": Unloadable(1, 1)}, {"meter": WriteOnly()}], ids=["model", "meter"]
)
def test_what_could_not_be_loaded_is_refused_on_entry(folder, objects):
    with pytest.raises(SessionError, match=f"^{next(iter(objects))} cannot load its own state"):  # noqa: SIM117
        with Session(folder, **objects):
            pytest.fail("entered")
