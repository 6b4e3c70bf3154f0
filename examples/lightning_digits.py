"""Classify handwritten digits with Lightning. It can be killed, evicted or resized at any moment.

torchrelay run --workers 2 examples/lightning_digits.py
"""

import argparse

import lightning
import torch
from digits import accuracy, load_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from torchrelay.train.lightning import RelayCallback, topology

GLOBAL_BATCH = 96


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("loss", loss)
        return loss

    def on_train_epoch_end(self) -> None:
        self.print(f"epoch {self.current_epoch + 1}/{self.trainer.max_epochs}  step {self.global_step}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.005)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", help="a shared folder, or a URL; by default the job's own")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    torch.set_num_threads(1)  # The model is tiny: more threads only compete with other ranks for cores.
    torch.manual_seed(0)
    images, held_out_images, labels, held_out_labels = load_split(torch.device("cpu"))
    trainer = lightning.Trainer(
        **topology(),
        strategy="ddp",  # Also for one rank, so that the data has the same order whichever size comes first.
        max_epochs=args.epochs,
        callbacks=[RelayCallback(args.output, save_every=args.save_every)],
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
    )
    model = Classifier()
    loader = DataLoader(TensorDataset(images, labels), GLOBAL_BATCH // trainer.world_size, shuffle=True)
    trainer.fit(model, loader)

    if trainer.is_global_zero:
        print(f"held-out accuracy: {accuracy(model, held_out_images, held_out_labels):.1%}", flush=True)


if __name__ == "__main__":
    main()
