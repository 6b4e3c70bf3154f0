"""The base class of the SDK's models, and their serialisation."""

from collections.abc import Mapping
from datetime import date
from pprint import pformat
from typing import Any, ClassVar


class Model:
    swagger_types: ClassVar[dict[str, str]]
    openapi_types: ClassVar[dict[str, str]]
    attribute_map: ClassVar[dict[str, str]]
    _required: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        cls.openapi_types = cls.swagger_types
        cls.attribute_map = {field: _camel_case(field) for field in cls.swagger_types}

    def __setattr__(self, field: str, value: object) -> None:
        if value is None and field in self._required:
            raise ValueError(f"Invalid value for `{field}`, must not be `None`")
        super().__setattr__(field, value)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields with snake_case keys, including those that are None."""
        return {field: _plain(getattr(self, field)) for field in self.swagger_types}

    def to_str(self) -> str:
        return pformat(self.to_dict())

    def __repr__(self) -> str:
        return self.to_str()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.to_dict() == other.to_dict()


def to_wire(value: Any) -> Any:
    """Return a value as the API server's JSON.

    This walks `attribute_map`, which every version of the `kubernetes` models has. Their own serialiser
    writes models that it does not know in snake_case.
    """
    if hasattr(value, "attribute_map"):
        fields = {key: getattr(value, field) for field, key in value.attribute_map.items()}
        return {key: to_wire(item) for key, item in fields.items() if item is not None}
    if isinstance(value, Mapping):
        return {str(key): to_wire(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_wire(item) for item in value]
    return value.isoformat() if isinstance(value, date) else value


def _plain(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _camel_case(field: str) -> str:
    first, *rest = field.split("_")
    return first + "".join(word.capitalize() for word in rest)
