"""How many ranks a pod runs. The agent starts that many, and the planner checks a local job by it."""

from __future__ import annotations

PER_DEVICE = ("", "auto", "gpu")
"""The values of `nprocPerNode` that ask for one rank for each device."""


def ranks_per_pod(nproc_per_node: str, *, devices: int, cores: int) -> int:
    if nproc_per_node in PER_DEVICE:
        return max(devices, 1)
    if nproc_per_node == "cpu":
        return max(cores, 1)
    if not nproc_per_node.isdecimal() or int(nproc_per_node) < 1:
        raise ValueError(f"nproc-per-node is {nproc_per_node!r}; give a positive number, auto, cpu or gpu")
    return int(nproc_per_node)
