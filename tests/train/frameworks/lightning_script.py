"""A Trainer on a linear model, with validation after each epoch. Tests choose its model and data."""

import os
import random
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch import callbacks as builtin
from lightning.pytorch import strategies
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import MeanMetric

from tests.train.frameworks.faults import EPOCHS, GLOBAL_BATCH, SAMPLES, Faults
from tests.train.launcher import note
from torchrelay.protocol.shared_progress import SharedProgress
from torchrelay.train.lightning import RelayCallback, last_checkpoint, topology


class Model(lightning.LightningModule):
    def __init__(self, faults, rate=0.05):
        super().__init__()
        self.line, self._faults, self._rate = nn.Linear(1, 1), faults, rate

    def loss(self, batch):
        numbers = torch.cat(batch) if isinstance(batch, list) else batch
        self._faults.see(self.global_step + 1, numbers)
        return (self.predict(numbers[:, None] / SAMPLES)[:, 0] - numbers % 5 / 5).square().mean()

    def predict(self, inputs):
        return self.line(inputs)

    def training_step(self, batch):
        note("rate", self.optimizers().param_groups[0]["lr"])
        return self.loss(batch)

    def validation_step(self, _):
        note("phase", SharedProgress.of_this_rank().read().phase)

    def on_train_epoch_end(self):
        note("evaluated", self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self._rate)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Measured(Model):
    """Keeps an epoch's running metrics, and has a schedule that needs the length of the data."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.mean = MeanMetric()
        self.save_hyperparameters({"home": Path("/")})  # Not a type that `weights_only` loads.

    def training_step(self, batch, batch_idx):
        self.mean(batch.float())
        self.log("object", self.mean, on_step=False, on_epoch=True)
        self.log("mean", batch.float().mean(), on_step=False, on_epoch=True, sync_dist=True)
        if batch_idx == 0:
            total = batch.sum().float()
            self.log("first", total, on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        return self.loss(batch)

    def on_train_epoch_end(self):
        note("hooks", [self.trainer.callback_metrics[name].item() for name in ("object", "mean", "first")])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        schedule = lr_scheduler.OneCycleLR(optimizer, self._rate, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Busy(Model):
    """Draws random numbers, and changes its state in the hooks around a step and an epoch."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.late, self.norm = nn.Linear(1, 1).requires_grad_(False), nn.BatchNorm1d(1, affine=False)
        self._losses, self._noise = [], torch.Generator().manual_seed(0)
        self._is_first = False

    def predict(self, inputs):
        hidden = nn.functional.dropout(self.line(self.norm(inputs)), 0.3)
        return (
            self.late(hidden) + (random.random() + torch.rand((), generator=self._noise)) / 10 + self._offset
        )

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), on_step=False, on_epoch=True)
        self._losses.append(loss)
        return loss

    def validation_step(self, _):
        self.log("score", 1.0 + self.global_step, batch_size=1)

    def on_train_start(self):
        self.optimizers().param_groups[0]["eps"] *= 1e5

    def on_train_epoch_start(self):
        self._offset, self._is_first = random.random(), True
        self.optimizers().param_groups[0]["lr"] *= 0.9
        self.line.bias.data += 0.1
        if self.current_epoch == 1:
            self.norm.eval()
            self.optimizers().optimizer.add_param_group({"params": self.late.requires_grad_().parameters()})

    def on_train_batch_end(self, *_):
        self.line.weight.data *= 0.9 if self._is_first else 0.99
        self._is_first = False

    def on_validation_end(self):
        note("hooks", ["validated", self.global_step])

    def on_train_epoch_end(self):
        note("hooks", ["loss", self.trainer.callback_metrics["loss"].item(), sum(self._losses).item()])
        self._losses.clear()

    def on_train_end(self):
        note("hooks", ["end", self.norm.running_mean.item()])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.line.parameters(), self._rate)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=1)
        config = {"scheduler": plateau, "monitor": "score", "interval": "step", "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": config}


class Manual(Model):
    """Steps one optimizer on every batch, and accumulates three for the other."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers()[: 2 if batch_idx % 3 == 2 else 1]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD([each], self._rate) for each in self.parameters()]


class Expert(Model):
    """Each rank trains a bias of its own."""

    _ddp_params_and_buffers_to_ignore = ("line.bias",)


class Sharded(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.line = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 2))

    def configure_model(self):
        fully_shard(self.line, mesh=self.device_mesh["data_parallel"])


class Overfitting(Model):
    """Its score is best after the second epoch."""

    def validation_step(self, _):
        self.log("score", abs(self.current_epoch - 1.0), batch_size=1)


class Diverging(Model):
    def training_step(self, batch):
        return self.loss(batch) * (float("nan") if self.global_step >= 7 else 1)


class Augmented(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


class Stream(IterableDataset):
    """Shards itself, and has another order in each pass."""

    def __init__(self):
        self._random = random.Random(0)

    def __iter__(self):
        worker = get_worker_info()
        own = list(range(SAMPLES))[int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])]
        own = own[worker.id :: worker.num_workers] if worker else own
        self._random.shuffle(own)
        return (each + random.random() / 2 for each in own)


class Endless:
    """A loader that goes on from epoch to epoch, with a place that only its `state_dict` shows."""

    __slots__ = ("_next",)

    def __init__(self):
        self._next = 0

    def __iter__(self):
        while True:
            self._next += 2
            yield torch.arange(self._next - 2, self._next)

    def state_dict(self):
        return {"next": self._next}

    def load_state_dict(self, state):
        self._next = state["next"]


class Reloading(lightning.LightningDataModule):
    def __init__(self, batch):
        super().__init__()
        self._batch = batch

    def train_dataloader(self):
        return DataLoader(torch.randperm(SAMPLES) + self.trainer.current_epoch, self._batch, shuffle=True)


class AsDeepSpeed(strategies.DDPStrategy):
    """The real one needs a GPU."""

    strategy_name = strategies.DeepSpeedStrategy.strategy_name


def _as_floats(numbers):
    return torch.tensor(numbers, dtype=torch.float32)


MODELS = {each.__name__: each for each in (Model, *Model.__subclasses__())}
DATA = {
    "plain": lambda batch, workers: DataLoader(range(SAMPLES), batch, shuffle=True, num_workers=workers),
    "augmented": lambda batch, workers: DataLoader(
        Augmented(), batch, shuffle=True, num_workers=workers, persistent_workers=bool(workers)
    ),
    "weighted": lambda batch, _: DataLoader(
        range(SAMPLES), batch, sampler=WeightedRandomSampler(range(1, SAMPLES + 1), SAMPLES)
    ),
    "stream": lambda batch, workers: DataLoader(Stream(), batch, num_workers=workers, collate_fn=_as_floats),
    "stateful": lambda batch, _: StatefulDataLoader(Stream(), batch, collate_fn=_as_floats),
    "endless": lambda *_: Endless(),
    "several": lambda batch, _: [DataLoader(Augmented(), batch), DataLoader(range(15), batch, shuffle=True)],
    "reloading": lambda batch, _: Reloading(batch),
}
CALLBACKS = {
    "early stopping": lambda: builtin.EarlyStopping("score", patience=2),
    "best": lambda: builtin.ModelCheckpoint(monitor="score"),
    "averaging": lambda: builtin.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2),
    "finder": lambda: builtin.LearningRateFinder(num_training_steps=3, update_attr=False),
    "accumulation": lambda: builtin.GradientAccumulationScheduler({1: 2}),
}
STRATEGIES = {
    "fsdp2": lambda: strategies.ModelParallelStrategy(int(os.environ["WORLD_SIZE"]), 1),
    "deepspeed": AsDeepSpeed,
    "async": lambda: strategies.DDPStrategy(checkpoint_io=AsyncCheckpointIO()),
}
_QUIET = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


def main(folder, *, entry="fit", argv=(), **arguments):
    sys.argv[1:] = argv
    torch.manual_seed(0)
    random.seed(os.environ["RANK"])
    {"fit": fit, "cli": fit_by_cli, "twice": fit_twice}[entry](folder, **arguments)


def fit(
    folder,
    *,
    options=None,
    relay=None,
    batch=None,
    workers=0,
    resumes=True,
    ckpt_path=None,
    model="Model",
    data="plain",
    callbacks=(),
    rate=0.05,
    without=None,
    tunes=False,
    **faults,
):
    settings = {**topology(), **_QUIET, "strategy": "ddp", "max_epochs": EPOCHS, "num_sanity_val_steps": 1}
    settings |= options or {}
    if settings["strategy"] in STRATEGIES:
        settings["strategy"] = STRATEGIES[settings["strategy"]]()
    callback = RelayCallback(folder, **{"save_every": 5, "keep": 2, **(relay or {})})
    trainer = lightning.Trainer(callbacks=[callback, *(CALLBACKS[each]() for each in callbacks)], **settings)
    if without:
        delattr(trainer.fit_loop, without)
    module = MODELS[model](Faults(**faults), rate)
    batch = batch or GLOBAL_BATCH // int(os.environ["WORLD_SIZE"]) // trainer.accumulate_grad_batches
    loaders = [DATA[data](batch, workers)]
    if data != "reloading":
        keeps_workers = data == "augmented" and bool(workers)
        loaders.append(DataLoader(range(4), num_workers=int(keeps_workers), persistent_workers=keeps_workers))
    if tunes:
        Tuner(trainer).lr_find(module, *loaders, num_training=3, attr_name="_rate", update_attr=False)
    trainer.fit(module, *loaders, ckpt_path=ckpt_path or (last_checkpoint(folder) if resumes else None))
    _note_weights(module)
    note("steps", trainer.global_step)
    if "best" in callbacks:
        best = trainer.checkpoint_callback
        note("best", [best.best_model_score.item(), torch.load(best.best_model_path)["global_step"]])


def fit_twice(folder, **faults):
    """Two models in turn, with one folder."""
    shared = Faults(**faults)
    for epochs in (1, 2):
        callback, module = RelayCallback(folder), Model(shared)
        trainer = lightning.Trainer(callbacks=[callback], max_epochs=epochs, **topology(), **_QUIET)
        trainer.fit(module, DATA["plain"](GLOBAL_BATCH, 0))
        _note_weights(module)
        note("last", os.path.relpath(last_checkpoint(folder), folder))


class Configured(Model):
    def __init__(self, stop_in: int | None = None):
        super().__init__(Faults(stop_in))

    def train_dataloader(self):
        return DATA["plain"](GLOBAL_BATCH, 0)


def fit_by_cli(folder, stop_in=None):
    relay = {"class_path": "torchrelay.train.lightning.RelayCallback", "init_args": {"folder": str(folder)}}
    trainer = {**_QUIET, "max_epochs": EPOCHS, "limit_val_batches": 0, "callbacks": [relay]}
    config = {"fit": {"seed_everything": 1, "model": {"stop_in": stop_in}, "trainer": trainer}}
    _note_weights(LightningCLI(Configured, save_config_callback=None, args=config).model)


def _note_weights(module):
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in module.parameters()]
    note("weights", [value for each in whole for value in each.flatten().tolist()])
