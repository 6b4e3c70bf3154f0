"""For the Hugging Face `Trainer`.

trainer = Trainer(model, args, ..., callbacks=[RelayCallback()])
trainer.train()
"""

from torchrelay.train.hf.callback import RelayCallback, last_checkpoint

__all__ = ["RelayCallback", "last_checkpoint"]
