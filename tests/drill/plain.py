"""A script that knows nothing of torchrelay unless told to report, and has the flaws that it is told to."""

import os
import signal
import sys
import time
from copy import deepcopy
from pathlib import Path

import torch
from torch import save

flaws = set(sys.argv[1:])
file = Path(os.environ["TORCHRELAY_OUTPUT"], "last.pt")
if "unseeded" not in flaws:
    torch.manual_seed(0)
model = torch.nn.Linear(8, 512)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
done, snapshot = 0, None
if "primes" in flaws:  # As DCP's `get_state_dict` does, to have a state to load into.
    for each in model.parameters():
        each.grad = torch.zeros_like(each)
    optimizer.step()
if file.exists() and "never-loads" not in flaws:
    state = torch.load(file)
    done = state["step"]
    if "only-counts" not in flaws:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    assert "cannot-load" not in flaws, "this checkpoint is no good"
print(f"starting from step {done}")
if "in-a-phase" in flaws:  # Until it has been frozen once.
    from torchrelay import train

    evaluating = train.phase("eval", hang_after="1h")
    evaluating.__enter__()
    signal.signal(signal.SIGCONT, lambda *_: evaluating.__exit__(None, None, None))

for step in range(done + 1, 20 if "short" in flaws else 10**9):
    optimizer.zero_grad()
    (model(torch.randn(4, 8)) - 1).square().mean().backward()
    optimizer.step()
    if "reports" in flaws:
        from torchrelay import train

        train.progress(step)
    if "saves-metrics" in flaws and step % 20 == 0:
        save({"step": step}, file.with_name("metrics.pt"))
    if "never-saves" in flaws:
        time.sleep(0.05)
    elif step % 500 == 0:
        weights = {
            name: each.half() if "half" in flaws else each for name, each in model.state_dict().items()
        }
        snapshot = deepcopy({"step": step, "model": weights, "optimizer": optimizer.state_dict()})
    elif snapshot:  # A step late, so that even a fault which follows the save at once loses one.
        save(snapshot, file.with_suffix(".new"))
        snapshot = None
        file.with_suffix(".new").replace(file)
