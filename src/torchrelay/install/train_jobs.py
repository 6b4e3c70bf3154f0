"""The CRDs that TrainJobs need. They are Kubeflow's and JobSet's, so ours stand in only for missing ones."""

from torchrelay.dialects import trainer
from torchrelay.dialects.trainer import schema
from torchrelay.install.crds import AGE, OPEN, STATE, crd_of, for_server
from torchrelay.model.meta import Manifest
from torchrelay.model.schema import Schema

_MADE_BY_US = {"app.kubernetes.io/managed-by": "torchrelay"}
_JOBSET_GROUP, _, _JOBSET_VERSION = trainer.JOBSET_API_VERSION.partition("/")
CRD_NAMES = (
    *(f"{kind.lower()}s.{trainer.GROUP}" for kind in (trainer.KIND, *trainer.RUNTIME_KINDS)),
    f"jobsets.{_JOBSET_GROUP}",
)


def render_train_job_crds() -> list[Manifest]:
    """Return the CRDs of `CRD_NAMES`. No JobSet is ever made, but Kueue watches them beside TrainJobs."""
    job = _version(
        trainer.VERSION, schema.MANIFEST["description"], spec=schema.JOB_SPEC, status=schema.STATUS
    )
    job |= {"subresources": {"status": {}}, "additionalPrinterColumns": [STATE, AGE]}
    runtime = _version(trainer.VERSION, "A template for TrainJobs.", spec=schema.RUNTIME_SPEC)
    jobset = {"name": _JOBSET_VERSION, "schema": {"openAPIV3Schema": OPEN}}
    crds = [
        crd_of(trainer.GROUP, trainer.KIND, job),
        crd_of(trainer.GROUP, trainer.CLUSTER_RUNTIME, runtime, "Cluster"),
        crd_of(trainer.GROUP, trainer.NAMESPACED_RUNTIME, runtime),
        crd_of(_JOBSET_GROUP, "JobSet", jobset),
    ]
    return [crd | {"metadata": crd["metadata"] | {"labels": _MADE_BY_US}} for crd in crds]


def is_foreign(stored: Manifest | None) -> bool:
    """Return whether a stored CRD is another project's, even if that was applied over ours."""
    if stored is None:
        return False
    metadata = stored["metadata"]
    is_generated = "controller-gen.kubebuilder.io/version" in metadata.get("annotations", {})
    return is_generated or not _MADE_BY_US.items() <= metadata.get("labels", {}).items()


def _version(name: str, description: str, **parts: Schema) -> Manifest:
    properties = {key: for_server(part, typed_templates=True) for key, part in parts.items()}
    root = {"type": "object", "description": description, "properties": properties, "required": ["spec"]}
    return {"name": name, "schema": {"openAPIV3Schema": root}}
