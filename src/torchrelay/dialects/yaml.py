"""Parse a YAML or JSON file into plain values, with limits on its size and depth."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from torchrelay.model.errors import InvalidJob
from torchrelay.model.schema import subfield

MAX_BYTES = 3 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 200_000

_TAG = "tag:yaml.org,2002:"
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TOO_DEEP = f"nests deeper than {MAX_DEPTH} levels; flatten it"
_TOO_LARGE = f"larger than {MAX_BYTES // 2**20} MiB"


def read_documents(data: bytes) -> list[Any]:
    """Return every document in `data`, or raise InvalidJob. An empty document is None."""
    if len(data) > MAX_BYTES:
        raise InvalidJob("", f"is {_TOO_LARGE}; split it into several files")
    text = _decode(data)
    if not text.lstrip().startswith(("{", "[")):
        return _read_yaml(text)
    try:
        documents = list(_read_json(text))
    except RecursionError:
        raise InvalidJob("", _TOO_DEEP) from None
    except ValueError as error:
        try:
            return _read_yaml(text)  # YAML's flow style starts as JSON does.
        except _Malformed:
            raise InvalidJob("", f"is not valid JSON ({error}); correct it there") from None
    converter = _Converter()
    return [converter.from_json(document, "", 1) for document in documents]


class _Malformed(InvalidJob):
    pass


class _DuplicateKeyDict(dict[str, Any]):
    """A JSON object that remembers a key given twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        self.repeated: str | None = None
        for key, value in pairs:
            if key in self:
                self.repeated = key
            self[key] = value


class _Decoder(yaml.reader.Reader):
    def check_printable(self, data: str) -> None:
        """Leave that to the parser, since JSON allows more characters than YAML."""


def _decode(data: bytes) -> str:
    """Return the file's text, as PyYAML decodes it."""
    try:
        text = _Decoder(data).prefix(len(data) + 1).removesuffix("\0")
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        problem = f"is not {error.encoding.upper()} text; save the file as UTF-8"
        raise InvalidJob(f"line {line}", problem) from None
    # Files joined with `cat` keep a byte-order mark each.
    return re.sub("(?m)^\ufeff+", "", text)


def _read_json(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder(object_pairs_hook=_DuplicateKeyDict)
    content = re.compile(r"\S")
    position = 0
    while start := content.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        yield value


def _read_yaml(text: str) -> list[Any]:
    converter = _Converter()
    try:
        _check_yaml_depth(text)
        return [converter.from_yaml(node, "", 1) for node in yaml.compose_all(text, Loader=_Parser)]
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in (error.problem or ""):  # libyaml looks ahead, and has a limit of its own.
            raise InvalidJob("", _TOO_DEEP) from None
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        raise _Malformed(place, f"not valid YAML ({problem}); check indentation, tabs and quotes") from None
    except yaml.YAMLError:
        raise _Malformed("", "holds a control character; remove it, or save the file as UTF-8") from None


def _check_yaml_depth(text: str) -> None:
    """Raise InvalidJob for too deep a file. The composer recurses in C, so it would crash the process."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, Loader=_Parser)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InvalidJob("", _TOO_DEEP)
        if count > 2 * MAX_VALUES:
            raise InvalidJob("", f"holds more than {MAX_VALUES:,} values; split it into several files")


class _Converter:
    """Converts nodes to plain values, and counts them as aliases expand, so that a YAML bomb stops early."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0
        self._scalars = yaml.constructor.SafeConstructor()

    def from_json(self, value: Any, field: str, depth: int) -> Any:
        self._count(depth, isinstance(value, dict | list))
        if isinstance(value, list):
            return [self.from_json(item, f"{field}[{n}]", depth + 1) for n, item in enumerate(value)]
        if not isinstance(value, _DuplicateKeyDict):
            return value
        if value.repeated is not None:
            raise InvalidJob(subfield(field, value.repeated), "duplicate key; keep one")
        return {key: self.from_json(item, subfield(field, key), depth + 1) for key, item in value.items()}

    def from_yaml(self, node: yaml.Node, field: str, depth: int) -> Any:
        self._count(depth, isinstance(node, yaml.CollectionNode))
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, field, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.from_yaml(item, f"{field}[{n}]", depth + 1) for n, item in enumerate(node.value)]
        return self._scalar(node, field)

    def _mapping(self, node: yaml.MappingNode, field: str, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode):
                raise InvalidJob(
                    field, f"the key on line {line} is not text; quote it, or fill in the template"
                )
            key = self._text(key_node)
            if key_node.tag == f"{_TAG}merge":
                sources = self.from_yaml(value_node, field, depth + 1)
                for source in sources if isinstance(sources, list) else [sources]:
                    if not isinstance(source, dict):
                        raise InvalidJob(field, f"'<<' on line {line} merges only mappings; give it one")
                    merged = source | merged
            elif key in own:
                raise InvalidJob(subfield(field, key), f"duplicate key on line {line}; keep one")
            else:
                own[key] = self.from_yaml(value_node, subfield(field, key), depth + 1)
        return merged | own

    def _scalar(self, node: yaml.Node, field: str) -> Any:
        """Convert a scalar as kubectl does: dates, `1:30` and `=` are strings."""
        text, kind = self._text(node), node.tag.removeprefix(_TAG)
        if kind in ("str", "timestamp", "value", "merge") or (kind in ("int", "float") and ":" in text):
            return text
        if kind not in ("int", "float", "bool", "null"):
            raise InvalidJob(field, f"has the YAML tag {node.tag!r}; remove it, or quote the value")
        try:
            if len(text) <= 100:
                return getattr(self._scalars, f"construct_yaml_{kind}")(node)
        except (ValueError, LookupError):
            pass
        raise InvalidJob(field, f"is not a valid {kind}; correct it, or quote it")

    def _text(self, node: yaml.Node) -> str:
        self._characters += len(node.value)
        if self._characters > MAX_BYTES:
            raise InvalidJob("", f"is {_TOO_LARGE} with its aliases expanded; use fewer aliases")
        return str(node.value)

    def _count(self, depth: int, nests: bool) -> None:
        self._values += 1
        if nests and depth > MAX_DEPTH:
            raise InvalidJob("", f"{_TOO_DEEP}, and let no alias refer to itself")
        if self._values > MAX_VALUES:
            raise InvalidJob("", f"holds more than {MAX_VALUES:,} values, aliases expanded; make it smaller")
