"""Read the ConfigMaps of a manifest file, for a local job to use in place of a cluster's."""

import re
from base64 import b64decode
from collections.abc import Iterator

from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import Job
from torchrelay.model.meta import Files, Manifest
from torchrelay.model.schema import checked, subfield
from torchrelay.model.validation import is_dns_name

_TEXTS = {"type": "object", "additionalProperties": {"type": "string"}}
_FIELDS = {
    "apiVersion": {},
    "kind": {},
    "metadata": {},
    "immutable": {},
    "data": _TEXTS,
    "binaryData": _TEXTS,
}


def read_config_map(manifest: Manifest) -> dict[str, bytes]:
    """Return its contents by key, checked as the API server would."""
    fields = checked(manifest, {"type": "object", "properties": _FIELDS})
    if not is_dns_name(name := manifest["metadata"]["name"]):
        raise InvalidJob(
            "metadata.name", f"{name[:60]!r} is not a name; use lower-case letters, digits and '-'"
        )
    contents = {key: text.encode() for key, text in fields.get("data", {}).items()}
    for key, text in fields.get("binaryData", {}).items():
        try:
            contents[key] = b64decode(re.sub(r"[\r\n]", "", text), validate=True)
        except ValueError:
            raise InvalidJob(
                subfield("binaryData", key), "is not base64; encode it, or move it to 'data'"
            ) from None
    for key in contents:
        if not re.fullmatch(r"(?!\.\.|\.$)[-._a-zA-Z0-9]{1,253}", key):
            raise InvalidJob(subfield("data", key), "is not a key; use letters, digits, '-', '_' and '.'")
    return contents


def referenced_names(job: Job) -> Iterator[str]:
    """Yield the names of the ConfigMaps that the job mounts or takes variables from."""
    for role in job.all_roles:
        spec = role.pod_spec
        sources = [volume.get("configMap") for volume in spec.get("volumes", ())]
        for container in (*spec.get("initContainers", ()), *spec["containers"]):
            sources += [each.get("configMapRef") for each in container.get("envFrom", ())]
            sources += [each.get("valueFrom", {}).get("configMapKeyRef") for each in container.get("env", ())]
        yield from (source.get("name", "") for source in sources if source)


def mounted_source(volume: Manifest) -> Manifest:
    """Return the `name` and `items` of the ConfigMap or Secret that a volume mounts, if it mounts one."""
    if secret := volume.get("secret"):
        return {**secret, "name": secret.get("secretName")}
    return dict(volume.get("configMap", {}))


def variables_from(container: Manifest, files: Files) -> dict[str, str]:
    """Return the variables that `envFrom` takes from the ConfigMaps in `files`."""
    return {
        source.get("prefix", "") + key: content.decode(errors="replace")
        for source in container.get("envFrom", ())
        for key, content in files.get(source.get("configMapRef", {}).get("name"), {}).items()
    }


def value_from(variable: Manifest, files: Files) -> str | None:
    """Return the value of a variable's `configMapKeyRef`, if `files` has it."""
    reference = variable.get("valueFrom", {}).get("configMapKeyRef", {})
    content = files.get(reference.get("name"), {}).get(reference.get("key"))
    return None if content is None else content.decode(errors="replace")
