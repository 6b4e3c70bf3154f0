"""JSON merge patch (RFC 7386), as the API server applies it to a job."""

from typing import Any


def merge_patch(target: Any, patch: Any) -> Any:
    """Mappings merge, null removes, and anything else replaces. Neither argument is changed."""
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
    """The merge patch that turns `old` into `new`. It names no field that stays, as another may change it."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    changed = {
        key: replacing_patch(old.get(key), value) for key, value in new.items() if old.get(key) != value
    }
    return dict.fromkeys(old.keys() - new.keys()) | changed
