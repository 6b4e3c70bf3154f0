"""Keep the objects of one kind that a job has for other controllers."""

from zlib import crc32

import msgspec

from torchrelay.model.companion import Companion
from torchrelay.model.meta import Manifest
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.types import DeleteCompanion, PutCompanion

_DIGEST_LABEL = "torchrelay/digest"


def existing(draft: PlanBuilder, kind: str) -> dict[str, Companion]:
    return {each.name: each for each in draft.observed.companions if each.kind == kind}


def converge(draft: PlanBuilder, kind: str, wanted: list[Manifest]) -> None:
    if draft.site.local:
        return
    found = existing(draft, kind)
    for manifest in wanted:
        metadata, spec = manifest["metadata"], manifest["spec"]
        digest = format(crc32(msgspec.json.encode(spec, order="sorted")), "08x")
        there = found.pop(metadata["name"], None)
        if there is None or _has_drifted(there, spec, digest):
            labels = metadata["labels"] | {_DIGEST_LABEL: digest}
            draft.actions.append(PutCompanion(manifest | {"metadata": metadata | {"labels": labels}}))
    draft.actions += [DeleteCompanion(each) for each in found.values() if not each.metadata.deleting]


def _has_drifted(there: Companion, spec: Manifest, digest: str) -> bool:
    """A server adds defaults and respells quantities, so nested fields are compared through their digest."""
    plain = ((key, value) for key, value in spec.items() if value and not isinstance(value, dict | list))
    return there.metadata.labels.get(_DIGEST_LABEL) != digest or any(
        there.spec.get(key) != value for key, value in plain
    )
