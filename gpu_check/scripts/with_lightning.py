"""Train with Lightning and the callback, through the faults of `disturbances`."""

from typing import Any

import lightning
import torch
from common import ON_GPU
from disturbances import BATCH, EPOCHS, SAVE_EVERY, on_step, on_trained, prepare
from torch import Tensor, nn
from torch.utils.data import DataLoader

from torchrelay.train.lightning import RelayCallback, topology


class Regression(lightning.LightningModule):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        self.trained_on = self.device
        return nn.functional.mse_loss(self.layers(batch["inputs"]), batch["labels"])

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        super().optimizer_step(*arguments, **keywords)
        on_step(self.global_step)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


layers, samples, directory = prepare()
trainer = lightning.Trainer(
    **topology(),
    accelerator="cuda" if ON_GPU else "cpu",
    strategy="ddp",
    deterministic=True,
    max_epochs=EPOCHS,
    callbacks=[RelayCallback(directory, save_every=SAVE_EVERY)],
    enable_checkpointing=False,
    enable_model_summary=False,
    enable_progress_bar=False,
    logger=False,
)
model = Regression(layers)
trainer.fit(model, DataLoader(samples, BATCH, shuffle=True))
on_trained(model.to(model.trained_on))  # `fit` ends by moving the model to the CPU.
