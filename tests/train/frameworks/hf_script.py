"""A Trainer on a linear model. Without `noise`, every sample counts the same however they are split."""

import math
import random

import datasets
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_pt_utils import LengthGroupedSampler

from tests.train.frameworks.faults import EPOCHS, GLOBAL_BATCH, SAMPLES, Faults
from tests.train.launcher import note
from torchrelay.protocol.shared_progress import SharedProgress
from torchrelay.train.hf import RelayCallback, last_checkpoint


class Model(nn.Module):
    """Its loss is a sum over `num_items_in_batch`, as a language model's is."""

    def __init__(self, on_samples, noise):
        super().__init__()
        self.line, self._on_samples, self._noise = nn.Linear(1, 1), on_samples, noise

    def forward(self, number, labels, num_items_in_batch=None, **_):
        if self.training:
            self._on_samples(number)
        else:
            note("phase", SharedProgress.of_this_rank().read().phase)
        inputs = nn.functional.dropout(number[:, None] / SAMPLES, self._noise, self.training)
        return {
            "loss": (self.line(inputs)[:, 0] - labels).square().sum() / (num_items_in_batch or len(labels))
        }


class MeanModel(Model):
    def forward(self, number, labels):
        return super().forward(number, labels)


class Evaluations(TrainerCallback):
    def on_evaluate(self, args, state, control, **_):
        note("evaluated", state.global_step)


class Meddling(TrainerCallback):
    """Halves the rate and draws a random number at each epoch's start, and cuts the first epoch short."""

    def __init__(self):
        self.epochs = 0

    def on_epoch_begin(self, args, state, control, lr_scheduler, **_):
        self.epochs += 1
        lr_scheduler.base_lrs = [rate / 2 for rate in lr_scheduler.base_lrs]
        torch.rand(())

    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 3

    def on_train_end(self, args, state, control, **_):
        note("epochs", self.epochs)


class Poisoning(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 7 and args.process_index == args.world_size - 1:
            model.line.bias.data.fill_(math.nan)


class Augmented:
    def __init__(self, items):
        self._items = items

    def __len__(self):
        return len(self._items)

    def __getitem__(self, index):
        item = self._items[index]
        return {**item, "labels": item["labels"] + random.random() + torch.rand(()).item()}


class Stream(IterableDataset):
    def __init__(self, items):
        self._items = items

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self._items[worker.id :: worker.num_workers] if worker else self._items)


class Shuffling(Stream):
    def __iter__(self):
        random.shuffle(items := list(self._items))
        return iter(items)


def hub_stream(items):
    return datasets.Dataset.from_list(items).to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=6)


class Grouping(Trainer):
    def _get_train_sampler(self, *_):
        size = self.args.train_batch_size * self.args.gradient_accumulation_steps
        return LengthGroupedSampler(size, lengths=[n % 7 for n in range(SAMPLES)])


class Gathering(Trainer):
    def compute_loss(self, model, inputs, *rest, **options):
        if model.training:
            note("gathered", [self.state.global_step + 1, self.accelerator.gather(inputs["number"]).tolist()])
        return super().compute_loss(model, inputs, *rest, **options)


class Averaging(Trainer):
    """Divides the loss by a running mean that it keeps in an attribute."""

    running = 1.0

    def compute_loss(self, model, inputs, *rest, **options):
        loss = super().compute_loss(model, inputs, *rest, **options)
        if not model.training:
            return loss
        self.running = 0.5 * self.running + 0.5 * loss.detach()
        return loss / self.running


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        sampler = DistributedSampler(self.train_dataset)
        return DataLoader(self.train_dataset, 4, sampler=sampler, collate_fn=self.data_collator)


DATA = {
    "list": list,
    "augmented": Augmented,
    "stream": Stream,
    "shuffling stream": Shuffling,
    "hub stream": hub_stream,
    "sharded stream": lambda items: Stream(items[torch.distributed.get_rank() :: 2]),
}
TRAINERS = {
    "plain": Trainer,
    "averaging": Averaging,
    "gathering": Gathering,
    "grouping": Grouping,
    "own loader": OwnLoader,
}
CALLBACKS = {"meddling": Meddling, "poisoning": Poisoning, "early stopping": lambda: EarlyStoppingCallback(2)}


def main(
    folder,
    *,
    output_dir=None,
    options=None,
    relay=None,
    data="list",
    kind="plain",
    callbacks=(),
    noise=0.0,
    has_mean_loss=False,
    is_late=False,
    resumes=True,
    second_training=None,
    missing=None,
    **faults,
):
    torch.manual_seed(0)
    faults, items = Faults(**faults), [{"number": n, "labels": n % 5 / 5} for n in range(SAMPLES)]
    settings = {
        "use_cpu": True,
        "per_device_train_batch_size": GLOBAL_BATCH // 2,
        "per_device_eval_batch_size": 6,
        "num_train_epochs": EPOCHS,
        "learning_rate": 0.05,
        "eval_strategy": "epoch",
        "save_steps": 5,
        "save_total_limit": 2,
        "disable_tqdm": True,
        "report_to": [],
        "ddp_find_unused_parameters": False,
        **(options or {}),
    }
    if missing:
        delattr(transformers.Trainer, missing)

    def see(samples):
        faults.see(trainer.state.global_step + 1, samples)
        note("rate", trainer.optimizer.param_groups[0]["lr"])

    model = (MeanModel if has_mean_loss else Model)(see, noise)
    callback = RelayCallback(folder if output_dir else None, **(relay or {}))
    trainer = TRAINERS[kind](
        model,
        TrainingArguments(str(output_dir or folder), **settings),
        train_dataset=DATA[data](items),
        eval_dataset=items[:16],
        callbacks=[
            *([] if is_late else [callback]),
            Evaluations(),
            *(CALLBACKS[each]() for each in callbacks),
        ],
    )
    if is_late:
        trainer.add_callback(callback)
    output = trainer.train(resume_from_checkpoint=last_checkpoint(folder) if resumes else None)
    if second_training is not None:
        faults = Faults(**second_training)
        trainer.train()
    logs = [
        [each["step"], each["epoch"], each["loss"]] for each in trainer.state.log_history if "loss" in each
    ]
    note("end", {"step": output.global_step, "logs": logs, "random": torch.rand(()).item()})
    note("loss", output.training_loss)
    trainer.predict(items[:2])
    note("weights", [each.item() for each in model.parameters()])
    note("best", trainer.state.best_model_checkpoint)
