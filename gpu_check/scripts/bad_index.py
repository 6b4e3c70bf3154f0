"""Look up a row beyond an embedding's end in the first attempt. On a GPU, that trips an assert in the kernel.

There is no process group, whose watchdog could notice the broken context first and abort the rank.
"""

import torch
from common import DEVICE, attempt

embedding = torch.nn.Embedding(10, 4).to(DEVICE)
row = torch.tensor([10 if attempt() == 1 else 9], device=DEVICE)
print(embedding(row).sum().item())
