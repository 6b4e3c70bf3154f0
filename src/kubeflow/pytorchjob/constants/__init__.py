"""Programs reach these as `constants.NAME`, and also as `constants.constants.NAME`."""

from kubeflow.pytorchjob.constants.constants import *  # noqa: F403
