"""For Lightning's `Trainer`, from `lightning` or `pytorch_lightning`.

trainer = Trainer(**topology(), callbacks=[RelayCallback()])
trainer.fit(model, loader)
"""

from torchrelay.train.lightning.callback import RelayCallback, last_checkpoint, topology

__all__ = ["RelayCallback", "last_checkpoint", "topology"]
