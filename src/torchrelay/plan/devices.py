"""What a pod's spec tells of its trainer's accelerators. A sidecar's do not count."""

import re

from torchrelay.model.job import GPU, Role

_WHOLE_DEVICES = (GPU, "amd.com/gpu", "habana.ai/gaudi")
"""The resources whose unit is one device."""
_NO_ACCELERATOR = re.compile(r"[^/]*|(rdma|vpc\.amazonaws\.com|([^/]*\.)?kubernetes\.io)/(?!.*gpu).*")
"""Kubernetes' own resources, and the usual network adapters."""


def trainer_devices(role: Role) -> int | None:
    """Return the number of devices of the container that trains, or None if only its node can tell.

    A claim, or a resource of another name, may stand for any number of devices, a share of one, or none.
    """
    resources = role.main_container.get("resources", {})
    amounts = resources.get("requests", {}) | resources.get("limits", {})
    requested = {name: str(amount) for name, amount in amounts.items() if str(amount) != "0"}
    for name in _WHOLE_DEVICES:
        if requested.get(name, "").isdecimal():
            return int(requested[name])
    is_unclear = resources.get("claims") or not all(map(_NO_ACCELERATOR.fullmatch, requested))
    return None if is_unclear else 0
