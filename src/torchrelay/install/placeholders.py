"""Manifests with placeholders. `fill` completes them, and scripts/chart.py turns them into Helm templates."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

PLACEHOLDER = re.compile(r"<<(\w+)>>")
_EMPTY: tuple[object, ...] = ("", [], {})


def placeholder(name: str) -> str:
    """Return a placeholder for the value `name`.

    Within a string it is replaced by text. Alone it is replaced by any value: an empty one drops its key from
    a mapping, and a list within a list is spliced in.
    """
    return f"<<{name}>>"


@dataclass(frozen=True)
class ValueTest:
    """A test that the value `name` is not empty, or that it equals `equals`."""

    name: str
    equals: str | None = None
    negated: bool = False

    def __invert__(self) -> "ValueTest":
        return ValueTest(self.name, self.equals, not self.negated)

    def holds(self, values: Mapping[str, Any]) -> bool:
        value = values[self.name]
        return bool(value if self.equals is None else value == self.equals) != self.negated


class When:
    """List items that are included only if `condition` holds."""

    def __init__(self, condition: ValueTest, *items: object) -> None:
        self.condition = condition
        self.items = list(items)


def fill(part: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(part, dict):
        filled = {key: fill(value, values) for key, value in part.items()}
        return {
            key: value for key, value in filled.items() if not (is_placeholder(part[key]) and value in _EMPTY)
        }
    if isinstance(part, list):
        return list(_fill_items(part, values))
    if is_placeholder(part):
        return values[part[2:-2]]
    return PLACEHOLDER.sub(lambda found: str(values[found[1]]), part) if isinstance(part, str) else part


def is_placeholder(part: object) -> bool:
    return isinstance(part, str) and PLACEHOLDER.fullmatch(part) is not None


def _fill_items(items: list[Any], values: Mapping[str, Any]) -> Iterator[Any]:
    for item in items:
        if not isinstance(item, When):
            yield from fill(item, values) if is_placeholder(item) else [fill(item, values)]
        elif item.condition.holds(values):
            yield from _fill_items(item.items, values)
