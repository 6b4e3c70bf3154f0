"""Keep a small Secret for each job that has an output, which outlives the job and leads to its record.

It holds the manifest that `model.deleted` keeps. A pod that reads the record is rendered from that, with the
permissions of whoever asks, so it is neither taken from the output nor kept in a ConfigMap.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from torchrelay.client.backend import identity
from torchrelay.client.kubernetes.errors import delete_if_there
from torchrelay.dialects.expansion import literal
from torchrelay.dialects.output import declared_output, record_location
from torchrelay.dialects.registry import outline
from torchrelay.kube import Api, ApiError
from torchrelay.kube.resources import SECRETS
from torchrelay.model.deleted import kept_of
from torchrelay.model.meta import Manifest
from torchrelay.protocol import records
from torchrelay.protocol.variables import OUTPUT_VARIABLE

_LABEL = "torchrelay/record-of"
_TYPE = "torchrelay/record"
_KEY = "job.json"


def store(api: Api, manifest: Manifest, deleted_at: datetime | None = None) -> None:
    """Create or update the entry of a stored job, if it has a record."""
    job = outline(manifest)
    if not record_location(job):
        return
    kept = kept_of(manifest, deleted_at)
    for variable in _output_variables(kept["spec"]):
        variable["value"] = literal(declared_output(job))  # It may refer to one that is left out.
    content = json.dumps({"format": records.FORMAT, "manifest": kept}).encode()
    secret = {
        "metadata": {"name": _name_of(manifest), "labels": {_LABEL: job.name}},
        "type": _TYPE,
        "data": {_KEY: b64encode(content).decode()},
    }
    try:
        api.request("POST", SECRETS.path(job.namespace), body=secret)
    except ApiError as error:
        if error.reason != "AlreadyExists":
            raise
        api.request("PUT", SECRETS.path(job.namespace, _name_of(manifest)), body=secret)


def read(api: Api, namespace: str | None, name: str | None) -> list[Manifest]:
    """Return the entries' manifests, of live jobs too. One that is damaged or misplaced is passed over."""
    selectors = {"labelSelector": f"{_LABEL}={name}" if name else _LABEL, "fieldSelector": f"type={_TYPE}"}
    found = []
    for secret in api.items(SECRETS.path(namespace), params=selectors):
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            entry, metadata = json.loads(b64decode(secret["data"][_KEY])), secret["metadata"]
            manifest = entry["manifest"]
            is_in_place = identity(manifest) == (metadata["namespace"], metadata["labels"][_LABEL])
            if entry["format"] == records.FORMAT and is_in_place and _name_of(manifest) == metadata["name"]:
                found.append(manifest)
    return found


def remove(api: Api, manifest: Manifest) -> None:
    delete_if_there(api, SECRETS.path(identity(manifest)[0], _name_of(manifest)))


def _output_variables(part: object) -> Iterator[Manifest]:
    """Yield each entry of an `env` that sets the output, wherever in a spec it is."""
    if isinstance(part, dict):
        variables = part["env"] if isinstance(part.get("env"), list) else ()
        yield from (each for each in variables if each["name"] == OUTPUT_VARIABLE and "value" in each)
        part = list(part.values())
    for each in part if isinstance(part, list) else ():
        yield from _output_variables(each)


def _name_of(manifest: Manifest) -> str:
    return f"{identity(manifest)[1]}-record-{manifest['metadata']['uid'][: records.KEY_LENGTH]}"
