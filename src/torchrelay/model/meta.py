"""What every Kubernetes object has."""

from datetime import datetime
from typing import Any, TypeAlias

from msgspec import Struct

Manifest: TypeAlias = dict[str, Any]
"""An object as the API server spells it. Users' templates stay in this form, so no field is lost."""

Files: TypeAlias = dict[str, dict[str, bytes]]
"""The files that come with a job: by ConfigMap, then by key."""


class Record(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """An immutable view of some of an object's fields."""


class Owner(Record, frozen=True):
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Meta(Record, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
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
