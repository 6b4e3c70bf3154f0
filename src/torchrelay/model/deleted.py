"""What a backend keeps of a deleted job's manifest, so that its name still leads to its output."""

import copy
from datetime import datetime

from torchrelay.model.meta import Manifest
from torchrelay.model.options import PREFIX

_OWN_VARIABLES = "TORCHRELAY_"


def kept_of(manifest: Manifest, deleted_at: datetime | None) -> Manifest:
    """Return the manifest without the user's variables and annotations, where secrets may be spelt out."""
    given, spec = manifest["metadata"], copy.deepcopy(manifest.get("spec", {}))
    metadata = {
        key: given[key] for key in ("name", "namespace", "uid", "creationTimestamp", "labels") if key in given
    }
    metadata["annotations"] = {
        key: value for key, value in given.get("annotations", {}).items() if key.startswith(PREFIX)
    }
    if deleted_at:
        metadata["deletionTimestamp"] = deleted_at.isoformat()
    _remove_settings(spec)
    head = {key: manifest[key] for key in ("apiVersion", "kind")}
    return head | {"metadata": metadata, "spec": spec, "status": manifest.get("status") or {}}


def _remove_settings(value: object) -> None:
    if isinstance(value, dict):
        value.pop("annotations", None)
        if isinstance(variables := value.get("env"), list):
            value["env"] = [
                each
                for each in variables
                if isinstance(each, dict) and str(each.get("name")).startswith(_OWN_VARIABLES)
            ]
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        _remove_settings(each)
