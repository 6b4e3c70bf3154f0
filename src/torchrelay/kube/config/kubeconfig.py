"""Parse one kubeconfig file. Errors name the file and the field, and never show a value."""

import re
from base64 import b64decode
from functools import cache
from pathlib import Path
from typing import Any

from torchrelay.kube.config.credentials import read_file
from torchrelay.kube.errors import ConfigError


class UnquotedScalar(str):
    """A YAML number, date or boolean, kept as typed: a namespace may be `007`, and a context `no`."""


class _RepeatedSection(Exception):
    """Two kubeconfigs were concatenated.

    YAML would silently keep the second, which may be another cluster.
    """


class Section:
    """A mapping in a kubeconfig. A field that is absent or null reads as empty."""

    def __init__(self, fields: object, file: Path, location: str = "") -> None:
        self.file = file
        self.location = location
        if fields is not None and not isinstance(fields, dict):
            raise ConfigError(f"{self.source()} must be a mapping of fields; correct or replace the file")
        self.fields: dict[str, Any] = fields or {}

    def source(self, field: str = "") -> str:
        location = self._locate(field)
        return f"kubeconfig {self.file}: {location}" if location else f"kubeconfig {self.file}"

    def error(self, field: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.source(field)} {problem}")

    def text(self, field: str) -> str:
        return self._as_text(self.fields.get(field), field)

    def required_text(self, field: str) -> str:
        if text := self.text(field):
            return text
        raise self.error(field, "is missing; add it")

    def texts(self, field: str) -> list[str]:
        return [self._as_text(value, field) for value in self._list(field)]

    def flag(self, field: str) -> bool:
        word = self.text(field).lower()
        if word not in ("true", "yes", "on", "false", "no", "off", ""):
            raise self.error(field, "must be true or false")
        return word in ("true", "yes", "on")

    def section(self, field: str) -> "Section":
        return Section(self.fields.get(field), self.file, self._locate(field))

    def sections(self, field: str) -> list["Section"]:
        return [
            Section(fields, self.file, self._locate(f"{field}[{index}]"))
            for index, fields in enumerate(self._list(field))
            if fields is not None
        ]

    def path(self, field: str) -> Path | None:
        text = self.text(field)
        return self.file.parent / text if text else None

    def content(self, field: str) -> bytes | None:
        """Return the decoded `<field>-data`, or else the content of the file that `field` names."""
        if encoded := "".join(self.text(f"{field}-data").split()):
            try:
                return b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
            except ValueError:
                raise self.error(f"{field}-data", "is not valid base64; copy it again, whole") from None
        path = self.path(field)
        return read_file(path, self.source(field)) if path else None

    def _locate(self, field: str) -> str:
        return ".".join(part for part in (self.location, field) if part)

    def _list(self, field: str) -> list[object]:
        values = self.fields.get(field)
        if values is not None and not isinstance(values, list):
            raise self.error(field, "must be a list")
        return values or []

    def _as_text(self, value: object, field: str) -> str:
        if value is not None and not isinstance(value, str):
            raise self.error(field, "must be a string")
        return "" if value is None else str(value)


def read_document(file: Path) -> Section:
    """Parse a kubeconfig file: YAML or JSON, in UTF-8 or UTF-16."""
    import yaml  # Local commands never get here.

    content = read_file(file, "kubeconfig")
    try:
        documents = [each for each in yaml.load_all(content, _yaml_loader()) if each is not None]
    except yaml.reader.ReaderError:
        raise ConfigError(f"kubeconfig {file} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except _RepeatedSection as error:
        raise ConfigError(
            f"kubeconfig {file}: {error} is given twice; list several files in KUBECONFIG, do not join them"
        ) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's own message quotes the input, which may be a secret.
        mark = getattr(error, "problem_mark", None)
        problem = re.split(r" ['\"]", getattr(error, "problem", None) or "unreadable content")[0]
        location = f" at line {mark.line + 1}" if mark else ""
        raise ConfigError(
            f"kubeconfig {file} is not valid YAML or JSON{location} ({problem}); correct or replace the file"
        ) from None
    if len(documents) > 1:
        raise ConfigError(
            f"kubeconfig {file} holds several YAML documents; give each a file, and list those in KUBECONFIG"
        )
    return Section(documents[0] if documents else None, file)


@cache
def _yaml_loader() -> Any:
    import yaml

    base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

    def construct_document(loader: Any, root: yaml.Node) -> object:
        keys = [key.value for key, _ in root.value] if isinstance(root, yaml.MappingNode) else []
        for section in ("clusters", "contexts", "users", "current-context"):
            if keys.count(section) > 1:
                raise _RepeatedSection(section)
        return base.construct_document(loader, root)

    loader: Any = type("Loader", (base,), {"construct_document": construct_document})
    for tag in ("bool", "int", "float", "timestamp", "value"):
        loader.add_constructor(f"tag:yaml.org,2002:{tag}", lambda _, node: UnquotedScalar(node.value))
    return loader
