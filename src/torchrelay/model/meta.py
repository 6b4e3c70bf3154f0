"""Object metadata, and the base classes of all typed Kubernetes objects."""

from datetime import datetime
from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec import Struct, field

Manifest: TypeAlias = dict[str, Any]
"""An object as the API server's JSON. Users' templates stay in this form, so that no field is lost."""

Files: TypeAlias = dict[str, dict[str, bytes]]
"""The files that come with a job: by ConfigMap, then by key."""

# Field types for the job's status. They add to the CRD's schema, where a plain `int` is an int32 from 0 up.
Time: TypeAlias = Annotated[datetime, msgspec.Meta(extra_json_schema={"format": "date-time"})]
Int64: TypeAlias = Annotated[int, msgspec.Meta(extra_json_schema={"format": "int64"})]
ExitCode: TypeAlias = Annotated[int, msgspec.Meta(extra_json_schema={"minimum": -(2**31)})]


class Record(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """An immutable struct with camelCase JSON names, for some of an object's fields."""


class Owner(Record, frozen=True):
    """An entry of `ownerReferences`."""

    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class PodAnnotations(Record, frozen=True):
    """The only annotations that the planner reads. Keeping all would multiply the size of a cached pod."""

    world_size: str = field(default="", name="kubedl.io/world-size")


class Meta(Record, frozen=True):
    """The fields of `ObjectMeta` that torchrelay reads."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    labels: dict[str, str] = {}
    annotations: PodAnnotations = PodAnnotations()
    finalizers: tuple[str, ...] = ()
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int = 0
    owner_references: tuple[Owner, ...] = ()

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owner_references if owner.controller), None)

    @property
    def deleting(self) -> bool:
        return self.deletion_timestamp is not None


class Child(Record, frozen=True):
    """An object that a job owns."""

    metadata: Meta

    @property
    def name(self) -> str:
        return self.metadata.name


def controller_reference(api_version: str, kind: str, name: str, uid: str) -> Manifest:
    return {
        "apiVersion": api_version,
        "kind": kind,
        "name": name,
        "uid": uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }


class AuxiliaryResource(Child, frozen=True):
    """A child for another controller: a PodGroup, HorizontalPodAutoscaler, NetworkPolicy or Ingress."""

    api_version: str = ""
    kind: str = ""
    spec: Manifest = {}
    status: Manifest = {}


def as_selector(labels: dict[str, str]) -> str:
    """Return the label selector that matches all of `labels`."""
    return ",".join(f"{key}={value}" for key, value in labels.items())
