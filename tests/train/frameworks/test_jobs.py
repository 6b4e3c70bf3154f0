"""The frameworks in supervised jobs: the examples, scripts that know nothing of us, and warm start."""

import json
import math
import os
import re
import shutil
import string
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import CHECKOUT
from tests.support.manifests import job, role
from tests.support.supervised import python_role, supervised
from tests.train.frameworks.jobs import probed, steps_of, until_training
from tests.train.frameworks.models import write_tiny_gpt2
from torchrelay.protocol import bundle

UNCHANGED = Path(__file__).with_name("unchanged")
HF_EXAMPLE = CHECKOUT / "examples/hf_finetune.py"
LIGHTNING_EXAMPLE = CHECKOUT / "examples/lightning_digits.py"


def start(backend, script, *arguments, pods=2, **spec):
    variables = {
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "TORCHRELAY_OUTPUT": f"{backend.folder}/output",
    }
    env = [{"name": name, "value": value} for name, value in variables.items()]
    worker = python_role(backend, script, *map(str, arguments), replicas=pods, env=env)
    backend.apply(job(worker=worker, annotations=supervised(), backoffLimit=1, **spec))


def finish(backend):
    """Returns the job's state and its output."""
    backend.open_gate("hurry")
    ended = backend.client.wait("train", timeout=600)
    output = backend.cli("logs", "train").stdout
    assert ended.succeeded, f"{ended.message}\n{output}"
    return ended.supervision, output


def go_through_every_fault(cluster, *, total_steps, save_every, new_size):
    attempt = until_training(cluster, after=0, size=2)
    cluster.evict("train-worker-0")
    attempt = until_training(cluster, after=attempt, size=2)
    cluster.cli("scale", "train", f"--workers={new_size}")
    killed = until_training(cluster, after=attempt, size=new_size)
    cluster.open_gate("die-saving")
    until_training(cluster, after=killed, size=new_size, steps=1)
    state, output = finish(cluster)

    steps = steps_of(cluster)
    before, after = ([n for each, _, n, _ in steps if (each > killed) == late] for late in (False, True))
    assert before == list(range(1, len(before) + 1)), "planned stops lose no step and repeat none"
    assert after == list(range(after[0], total_steps + 1))
    assert 0 <= before[-1] - after[0] < save_every, "the kill costs the steps since the save before"
    assert (state.retries_used, state.last_cause.kind, state.attempt.cold_reason) == (1, "Signal", "")
    assert f"{cluster.folder}/output/checkpoint-{total_steps}" in cluster.cli("get", "train").stdout
    return output


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_the_hugging_face_example_through_every_fault(cluster):
    model = write_tiny_gpt2(cluster.folder / "model")

    flags = [f"--model={model}", "--length=8", "--passages=1024", "--epochs=4", "--save-every=10"]
    start(cluster, probed(cluster, HF_EXAMPLE, 0.5), *flags)
    output = go_through_every_fault(cluster, total_steps=240, save_every=10, new_size=1)
    assert "held-out loss" in output


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_the_lightning_example_through_every_fault(cluster):
    start(cluster, probed(cluster, LIGHTNING_EXAMPLE, 0.4), "--save-every=10")
    output = go_through_every_fault(cluster, total_steps=300, save_every=10, new_size=1)
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1]) >= 95


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_distilgpt2_through_every_fault(distilgpt2, cluster):
    model = shutil.copytree(distilgpt2, cluster.folder / "model")
    flags = [f"--model={model}", "--length=16", "--passages=256", "--global-batch=8"]
    start(cluster, probed(cluster, HF_EXAMPLE, 2), *flags, "--save-every=5")
    output = go_through_every_fault(cluster, total_steps=60, save_every=5, new_size=3)
    assert "keeping the global batch at 8: 3 ranks" in output
    state = json.loads((cluster.folder / "output/checkpoint-60/trainer_state.json").read_text())
    losses = [entry["loss"] for entry in state["log_history"] if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["with_trainer", "with_lightning", "with_accelerate"])
def test_an_unchanged_script_runs_and_restarts(cluster, name):
    model = write_tiny_gpt2(cluster.folder / "model")

    start(cluster, probed(cluster, UNCHANGED / f"{name}.py", 0.5), cluster.folder / "output", model)
    until_training(cluster, after=0, size=2, steps=6)
    cluster.open_gate("die-now")
    until_training(cluster, after=1, size=2)
    cluster.cli("suspend", "train")  # Lightning answers SIGTERM by exiting 0, which is no success.
    cluster.until_pods({})
    cluster.cli("resume", "train")
    until_training(cluster, after=2, size=2, steps=1)
    state, output = finish(cluster)

    assert output.count("finished on 2 ranks") == 1
    assert (state.retries_used, state.attempt.cold_reason) == (1, "")
    assert next(count for attempt, _, count, _ in steps_of(cluster) if attempt == 2) > 5
    assert steps_of(cluster)[-1][2] == 40
    assert ("Warning", "NoProcessGroup") not in cluster.event_reasons()


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_the_manuals_commands_train_both_examples(blocks, local):
    shutil.copytree(CHECKOUT / "examples", "examples")
    blocks.fill(MODEL=write_tiny_gpt2(local.folder / "model"))
    untrained_loss = math.log(len(string.printable))
    assert float(re.search(r"held-out loss: ([\d.]+)", blocks.run())[1]) < untrained_loss
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", blocks.run())[1]) >= 95


@pytest.mark.soak
def test_accelerate_launch_finds_the_other_pods(blocks, local):
    source = (UNCHANGED / "with_accelerate.py").read_text()
    (local.folder / "train.py").write_text(source.replace("*sys.argv[1:]", '"output"'))
    command = ["sh", "-c", blocks.take().replace("$", "$$")]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
    local.apply(job(worker=role(command, 2), annotations=supervised()), env={"PATH": path})
    _, output = finish(local)
    assert output.count("finished on 2 ranks") == 1


@pytest.mark.slow
def test_the_hugging_face_callback_passes_on_the_trainers_logs_and_total(local):
    flags = ["--length=8", "--passages=256", "--global-batch=8", "--epochs=1"]
    start(local, HF_EXAMPLE, f"--model={write_tiny_gpt2(local.folder / 'model')}", *flags, pods=1)
    finish(local)
    job = local.job()
    state = json.loads(
        (local.folder / f"output/checkpoint-{job.progress.step}/trainer_state.json").read_text()
    )
    losses = [(each["step"], each["loss"]) for each in state["log_history"] if "loss" in each]
    assert job.series["loss"] == [(step, pytest.approx(loss, rel=1e-4)) for step, loss in losses] != []
    assert job.progress.total_steps == state["max_steps"]
    assert "eval_loss" in job.progress.values


@pytest.mark.slow
def test_the_lightning_callback_passes_on_the_modules_logs_and_total(local):
    tested = """trainer.fit(model, loader)
    model.test_step = lambda *_: model.log("accuracy", 0.5)
    lightning.Trainer(accelerator="cpu", callbacks=[RelayCallback()]).test(model, loader)"""
    shutil.copy(CHECKOUT / "examples/digits.py", local.folder)
    (local.folder / "train.py").write_text(
        LIGHTNING_EXAMPLE.read_text().replace("trainer.fit(model, loader)", tested)
    )
    start(local, "train.py", "--epochs=7", pods=1)
    finish(local)
    job = local.job()
    assert (job.progress.step, job.progress.total_steps) == (105, 105)
    [(first, higher), (second, lower)] = job.series["loss"]
    assert (first, second, higher > lower) == (50, 100, True)
    assert job.series["accuracy"] == [(105, 0.5)]


TWO_OPTIMIZERS = """
import lightning, torch
from torchrelay.train.lightning import RelayCallback

class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line, self.automatic_optimization = torch.nn.Linear(1, 1), False

    def training_step(self, batch, index):
        for optimizer in self.optimizers()[: 1 + index % 2]:
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([each], 0.1) for each in self.parameters()]

trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, logger=False, callbacks=[RelayCallback()])
trainer.fit(Gan(), torch.utils.data.DataLoader(range(10)))
"""


@pytest.mark.slow
def test_lightnings_total_counts_every_step_of_manual_optimization(local):
    (local.folder / "train.py").write_text(TWO_OPTIMIZERS)
    start(local, "train.py", pods=1)
    finish(local)
    assert (local.job().progress.step, local.job().progress.total_steps) == (45, 45)


RANK_ZERO_ONLY = """\
import os, sys
import accelerate, lightning, pytorch_lightning, torch, torchmetrics, transformers as hf

assert "transformers.training_args" in sys.modules, "the template has what is used of transformers"

def note(name):
    with open("notes", "a") as notes:
        notes.write(f"{name} {os.environ['TORCHELASTIC_RESTART_COUNT']} {os.environ['RANK']}\\n")

lightning.pytorch.utilities.rank_zero_only(note)("lightning")
lightning.fabric.utilities.rank_zero_only(note)("fabric")
pytorch_lightning.utilities.rank_zero_only(note)("pytorch_lightning")
torchmetrics.utilities.prints.rank_zero_only(note)("torchmetrics")
if hf.TrainingArguments("output", use_cpu=True).should_save:
    note("transformers")
accelerate.PartialState().on_main_process(note)("accelerate")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
raise SystemExit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
"""


def test_rank_zero_only_code_runs_once_in_each_warm_attempt(local):
    (local.folder / "script.py").write_text(RANK_ZERO_ONLY)
    start(local, "script.py", pods=1, nprocPerNode="2")
    state, _ = finish(local)
    names = ("lightning", "fabric", "pytorch_lightning", "torchmetrics", "transformers", "accelerate")
    assert local.lines("notes") == [f"{name} {restarts} 0" for restarts in (0, 1) for name in names]
    assert state.attempt.cold_reason == ""


def test_the_bundle_carries_the_callbacks_and_only_their_own_import_loads_them(tmp_path):
    (tmp_path / "bundle.zip").write_bytes(bundle.build())
    script = """if True:
        import sys
        from importlib.util import find_spec
        sys.path.insert(0, "bundle.zip")
        import torchrelay.train
        print(*{"transformers", "lightning", "torchrelay.train.hf"}.intersection(sys.modules))
        import torchrelay.train.checkpoint.framework_files
        print(*(find_spec(f"torchrelay.train.{name}").origin for name in ("hf", "lightning")))
    """
    loaded, files = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, text=True
    ).splitlines()
    assert loaded == ""
    assert [each.partition("bundle.zip/")[2] for each in files.split()] == [
        "torchrelay/train/hf/__init__.py",
        "torchrelay/train/lightning/__init__.py",
    ]
