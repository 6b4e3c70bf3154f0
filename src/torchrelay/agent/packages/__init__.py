"""Installs `--requirements` on top of the image's packages, in the pod's scratch directory."""
