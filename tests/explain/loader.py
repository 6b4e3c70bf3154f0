"""A DataLoader worker that hands over 4 MiB and more. With no batch it fails in a thread, and we hang."""

import sys

import torch

images = torch.utils.data.TensorDataset(torch.zeros(8, 1 << 20))
batch_size = 4 if sys.argv[1] == "batched" else None
for _ in torch.utils.data.DataLoader(images, batch_size=batch_size, num_workers=1):
    pass
