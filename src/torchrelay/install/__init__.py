"""What a cluster needs before it can hold jobs."""

from torchrelay.install.crds import install_crds, render_crds

__all__ = ["install_crds", "render_crds"]
