"""An Accelerate script that knows nothing of torchrelay."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator


def main(output, *_):
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 1)
    loader = torch.utils.data.DataLoader(torch.ones(80, 4), 8)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    done = len(list(Path(output).glob("epoch-*")))
    if done:
        accelerator.load_state(f"{output}/epoch-{done - 1}")
    for epoch in range(done, 8):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
        accelerator.save_state(f"{output}/epoch-{epoch}")
    accelerator.print(f"finished on {accelerator.num_processes} ranks")


if __name__ == "__main__":
    main(*sys.argv[1:])
