"""A Lightning script that knows nothing of torchrelay."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.line(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main(output, *_):
    saves = ModelCheckpoint(output, save_last=True)
    trainer = lightning.Trainer(
        num_nodes=2, devices=1, max_epochs=8, callbacks=[saves], enable_progress_bar=False, logger=False
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(80, 4), 8), ckpt_path="last")
    if trainer.is_global_zero:
        print(f"finished on {trainer.world_size} ranks")


if __name__ == "__main__":
    main(*sys.argv[1:])
