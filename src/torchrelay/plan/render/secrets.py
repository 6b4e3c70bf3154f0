"""Tell a supervised job's agent which values are secret, so that it keeps them out of the job's status."""

from torchrelay.dialects.text import literal
from torchrelay.model.meta import Manifest
from torchrelay.protocol.variables import SECRET_PREFIX, SECRETS_VARIABLE

_OWN_MOUNTS = "/torchrelay/"
"""Shipped code lies in Secrets too, and a traceback must show it."""


def naming_its_secrets(container: Manifest, pod_spec: Manifest) -> Manifest:
    """Return the container with all that it takes from Secrets named for the agent. Twice changes no more.

    A whole Secret's keys are not known, so it is taken a second time, under a prefix.
    """
    variables, sources = container.get("env", []), container.get("envFrom", [])
    volumes = {each["name"] for each in pod_spec.get("volumes", ()) if _holds_secrets(each)}
    names = [
        *(
            name
            for each in variables
            if each["name"] == SECRETS_VARIABLE
            for name in each.get("value", "").split(":")
        ),
        *(literal(each["name"]) for each in variables if "secretKeyRef" in each.get("valueFrom", ())),
        *(
            literal(each["mountPath"])
            for each in container.get("volumeMounts", ())
            if each["name"] in volumes and not each["mountPath"].startswith(_OWN_MOUNTS)
        ),
    ]
    if listed := ":".join(dict.fromkeys(filter(None, names))):
        others = (each for each in variables if each["name"] != SECRETS_VARIABLE)
        container = container | {"env": [*others, {"name": SECRETS_VARIABLE, "value": listed}]}
    again = (each | {"prefix": SECRET_PREFIX} for each in sources if "secretRef" in each)
    if added := [each for each in again if each not in sources]:
        container = container | {"envFrom": [*sources, *added]}
    return container


def _holds_secrets(volume: Manifest) -> bool:
    return "secret" in volume or any(
        "secret" in each for each in volume.get("projected", {}).get("sources", ())
    )
