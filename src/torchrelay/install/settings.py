"""An installation's settings: the flags of `install`, and the Helm chart's values."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from torchrelay.model.errors import TorchrelayError
from torchrelay.model.meta import Manifest
from torchrelay.model.patch import merge_patch
from torchrelay.model.schema import suggestion

DEFAULT_NAMESPACE = "torchrelay-system"
"""The one namespace that `install` makes itself."""

_NAME = r"^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?$"
_DOTTED_NAME = r"^([a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?)?$"
_IMAGE = r"^([A-Za-z0-9][-A-Za-z0-9_.:/@]*)?$"


def _default_resources() -> dict[str, Any]:
    return {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}}


class Settings(msgspec.Struct, frozen=True, rename="camel"):
    image: Annotated[
        str, Meta(pattern=_IMAGE, description="The image that you built from the Dockerfile.")
    ] = ""
    watch_namespace: Annotated[
        str, Meta(pattern=_NAME, description="The one namespace whose jobs it runs. Empty means all.")
    ] = ""
    replicas: Annotated[int, Meta(ge=0, le=9, description="One leads, and the others stand by.")] = 2
    gang_scheduler_name: Annotated[
        str, Meta(pattern=_DOTTED_NAME, description="volcano, or the name of a scheduler-plugins scheduler.")
    ] = ""
    network_policies: Annotated[bool, Meta(description="Give every job a NetworkPolicy, plain ones too.")] = (
        False
    )
    supervised_network_policies: Annotated[
        bool, Meta(description="Give each supervised job a NetworkPolicy.")
    ] = True
    monitoring: Annotated[
        bool, Meta(description="Add a ServiceMonitor and a PrometheusRule, for the Prometheus Operator.")
    ] = False
    trainjobs: Annotated[
        bool,
        Meta(description="Run Kubeflow's TrainJobs too, and install their missing CRDs and stock runtime."),
    ] = False
    crds: Annotated[bool, Meta(description="Install and upgrade the CRDs. They are never deleted.")] = True
    extra_args: Annotated[list[str], Meta(description="More flags for 'torchrelay operator'.")] = []
    resources: Annotated[dict[str, Any], Meta(description="Of the operator's container.")] = field(
        default_factory=_default_resources
    )
    image_pull_secrets: Annotated[list[dict[str, str]], Meta(description="As in a pod's spec.")] = []
    node_selector: Annotated[dict[str, str], Meta(description="As in a pod's spec.")] = {}
    tolerations: Annotated[list[dict[str, Any]], Meta(description="As in a pod's spec.")] = []
    priority_class_name: Annotated[str, Meta(pattern=_DOTTED_NAME, description="As in a pod's spec.")] = ""

    @property
    def values(self) -> Manifest:
        values: Manifest = msgspec.to_builtins(self)
        return values

    def changed(self, values: Manifest) -> "Settings":
        """Return these settings merged with `values`, as Helm merges a user's values with a chart's."""
        known = self.values
        for name in values.keys() - known.keys():
            raise TorchrelayError(f"{name!r} is not a setting; {suggestion(name, known)}")
        try:
            return msgspec.convert(merge_patch(known, values), Settings)
        except msgspec.ValidationError as error:
            problem, _, path = str(error).partition(" - at `$.")
            name = re.split(r"\W", path)[0]
            cause = "is not a valid name" if "matching regex" in problem else f"cannot work ({problem})"
            raise TorchrelayError(f"the setting {name}: {values.get(name)!r} {cause}; correct it") from None
