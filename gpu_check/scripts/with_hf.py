"""Train with Hugging Face's Trainer and the callback, through the faults of `disturbances`."""

from typing import Any

from common import ON_GPU
from disturbances import BATCH, EPOCHS, SAVE_EVERY, on_step, on_trained, prepare
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from torchrelay.train.hf import RelayCallback


class Regression(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": nn.functional.mse_loss(self.layers(inputs), labels)}


class Disturb(TrainerCallback):
    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        on_step(state.global_step + 1)


layers, samples, directory = prepare()
arguments = TrainingArguments(
    output_dir=directory,
    use_cpu=not ON_GPU,
    per_device_train_batch_size=BATCH,
    num_train_epochs=EPOCHS,
    save_steps=SAVE_EVERY,
    report_to="none",
    disable_tqdm=True,
)
Trainer(Regression(layers), arguments, train_dataset=samples, callbacks=[Disturb(), RelayCallback()]).train()
on_trained(layers)
