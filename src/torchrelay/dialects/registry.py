"""The supported dialects, and functions that read or change a manifest of any of them."""

from torchrelay.dialects.base import Dialect
from torchrelay.dialects.base import read_status as read_status
from torchrelay.dialects.base import write_status as write_status
from torchrelay.dialects.kubedl.dialect import KUBEDL
from torchrelay.dialects.kubeflow.dialect import KUBEFLOW
from torchrelay.dialects.trainer.dialect import TRAINER
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest
from torchrelay.model.patch import replacing_patch
from torchrelay.model.schema import FindField, checked, well_typed

PYTORCHJOB_DIALECTS: tuple[Dialect, ...] = (KUBEFLOW, KUBEDL)
"""Those whose CRDs are always installed, and hold our status."""
DIALECTS: dict[str, Dialect] = {dialect.API_VERSION: dialect for dialect in (*PYTORCHJOB_DIALECTS, TRAINER)}
"""The dialects by apiVersion."""


def dialect_of(document: object) -> Dialect:
    """Return the dialect of a document's API group. The default is Kubeflow's, which reports a bad group."""
    given = document if isinstance(document, dict) else {}
    if given.get("kind") == TRAINER.KIND:
        return TRAINER
    api_version = str(given.get("apiVersion"))
    return next((each for each in DIALECTS.values() if api_version.startswith(each.GROUP)), KUBEFLOW)


def normalise(document: object, find_field: FindField | None = None) -> Manifest:
    """Validate a user's document, and return the manifest to store: no server fields, no defaults."""
    return dialect_of(document).normalise(document, find_field)


def to_job(manifest: Manifest) -> Job:
    """Return the job for a stored manifest, or raise InvalidJob. Unknown fields pass through to its pods."""
    dialect = dialect_of(manifest)
    return dialect.build(checked(manifest, dialect.SCHEMA, strict=False), read_status(manifest))


def to_suspended_job(manifest: Manifest) -> Job | None:
    """Return a job that is to be suspended, less any annotations that make it invalid, or else None.

    A queue that evicts a job must get its pods back, whatever a bad edit has done to it.
    """
    annotations = dict(manifest["metadata"].get("annotations", {}))
    while True:
        try:
            job = to_job(manifest | {"metadata": manifest["metadata"] | {"annotations": annotations}})
        except InvalidJob as error:
            if annotations.pop(error.field.removeprefix("metadata.annotations."), None) is None:
                return None
        else:
            return job if job.suspended else None


def outline(manifest: Manifest, *, for_listing: bool = False) -> Job:
    """Return as much of a stored job as can be read, even if it is invalid.

    A lax CRD admits anything, so mistyped fields and unreadable roles are left out. `for_listing` is faster:
    within pod templates, it checks only the fields of `PodOutline`.
    """
    return dialect_of(manifest).outline(manifest | {"spec": _typed_spec(manifest, not for_listing)})


def _typed_spec(manifest: Manifest, with_templates: bool = True) -> Manifest:
    schema = dialect_of(manifest).SCHEMA["properties"]["spec"] | {"required": ()}
    return well_typed(manifest.get("spec"), schema, follow_refs=with_templates) or {}


def update_patch(stored: Manifest, wanted: Manifest) -> Manifest:
    """Return the merge patch that gives `stored` the spec, labels and annotations of `wanted`."""
    spec = dialect_of(stored).updated_spec(_typed_spec(stored), wanted["spec"])
    metadata = {
        key: wanted["metadata"][key] for key in ("labels", "annotations") if key in wanted["metadata"]
    }
    return {"metadata": metadata, "spec": replacing_patch(stored.get("spec"), spec)}
