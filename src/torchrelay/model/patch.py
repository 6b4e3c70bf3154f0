"""JSON merge patches (RFC 7386), and the three-way merge of `apply`.

The merge uses kubectl's last-applied annotation, so the two tools can take turns.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import msgspec

from torchrelay.model import kueue
from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest


def merge_patch(target: Any, patch: Any) -> Any:
    """Return `target` with the patch applied: mappings merge, null removes, and anything else replaces."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_patch(merged.get(key), value)
    return merged


def replacing_patch(old: Any, new: Any) -> Any:
    """Return the merge patch that turns `old` into `new`. It omits equal fields, which others may change."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    changed = {
        key: replacing_patch(old.get(key), value) for key, value in new.items() if old.get(key) != value
    }
    return dict.fromkeys(old.keys() - new.keys()) | changed


LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_MAX_ANNOTATIONS_BYTES = 200 * 1024
"""The API server accepts 256 KiB in all."""
_SHARED = ("metadata", "labels", "annotations", "nodeSelector", "tolerations", "schedulingGates")
"""Fields whose entries are merged even if the file drops the field. Any other field is removed whole."""


def with_last_applied(manifest: Manifest) -> Manifest:
    """Return the manifest with the last-applied annotation, unless that would be too large."""
    record = msgspec.json.encode(manifest, order="sorted").decode()
    annotations = manifest["metadata"].get("annotations", {}) | {LAST_APPLIED: record}
    if len(msgspec.json.encode(annotations)) > _MAX_ANNOTATIONS_BYTES:
        return manifest
    return manifest | {"metadata": manifest["metadata"] | {"annotations": annotations}}


def three_way_merge(stored: Manifest, job: Job, wanted: Manifest, suspend_path: Sequence[str]) -> Manifest:
    """Return `wanted` with what others added to `stored`, and None for each label or annotation that goes.

    `job` is the outline of `stored`. With no record its whole spec is taken for the file's, unless Kueue
    has written to it. `suspend_path` leads from the spec to the field that Kueue owns.
    """
    current = stored["spec"] if isinstance(stored.get("spec"), dict) else {}
    is_suspended: Any = current
    for key in suspend_path:
        is_suspended = isinstance(is_suspended, dict) and is_suspended.get(key, False)
    is_admitted = not is_suspended and kueue.is_admitted(job)
    previous = _last_applied(stored) or {"metadata": {}, "spec": {} if is_admitted else current}
    spec = _merge(previous["spec"], current, wanted["spec"])
    if is_admitted or kueue.is_submitted(job):
        spec = merge_patch(
            spec, reduce(lambda value, key: {key: value}, reversed(suspend_path), is_suspended)
        )
    given = with_last_applied(wanted)["metadata"]
    metadata = {
        key: dict.fromkeys(previous["metadata"].get(key) or ()) | given.get(key, {})
        for key in ("labels", "annotations")
    }
    metadata["annotations"].setdefault(LAST_APPLIED, None)
    return wanted | {"metadata": metadata, "spec": spec}


def _last_applied(stored: Manifest) -> Manifest | None:
    try:
        text = stored["metadata"].get("annotations", {}).get(LAST_APPLIED, "")
        record = msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError:
        return None
    return record if all(isinstance(record.get(key), dict) for key in ("metadata", "spec")) else None


def _merge(previous: Any, stored: Any, wanted: Any, field: str = "") -> Any:
    """Return `wanted`, with whatever `stored` has that `previous` had not."""
    if isinstance(stored, dict) and isinstance(wanted, dict):
        previous = previous if isinstance(previous, dict) else {}
        merged = {
            key: _merge(previous.get(key), stored.get(key), value, key) for key, value in wanted.items()
        }
        for key in stored.keys() - wanted.keys():
            if key not in previous:
                merged[key] = stored[key]
            elif key in _SHARED and (rest := _merge(previous[key], stored[key], type(stored[key])(), key)):
                merged[key] = rest
        return merged
    if isinstance(stored, list) and isinstance(wanted, list):
        old, now, new = (_by_identity(each, field) for each in (previous or [], stored, wanted))
        if old is not None and now is not None and new is not None:
            theirs = [item for key, item in now.items() if key not in old and key not in new]
            return [_merge(old.get(key), now.get(key), item) for key, item in new.items()] + theirs
    return wanted


def _by_identity(items: Any, field: str) -> dict[bytes, Any] | None:
    """Return a list's items by what tells them apart, or None for a list that is replaced whole."""
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        return None
    key = {"volumeMounts": "mountPath"}.get(field, "name")
    if field != "tolerations" and any(key not in item for item in items):
        return None
    found = {msgspec.json.encode(item.get(key, item), order="sorted"): item for item in items}
    return found if len(found) == len(items) else None
