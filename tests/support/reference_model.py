"""The reference job's model: six layers with dropout, fused AdamW and a scheduler. Its state is 300 MB."""

import torch
from torch import nn

WIDTH, WAIT_SECONDS, GLOBAL_BATCH = 2048, 0.5, 16


def build_model(width=WIDTH):
    torch.manual_seed(0)
    return nn.Sequential(
        *[nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1)) for _ in range(6)]
    )


def build_optimizer(model):
    """Return it with its scheduler. It has two groups, so that a kill can come between them."""
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW([{"params": parameters[:6]}, {"params": parameters[6:]}], 1e-4, fused=True)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
