"""Programs reach these as `utils.name`, and also as `utils.utils.name`."""

from kubeflow.pytorchjob.utils.utils import *  # noqa: F403
