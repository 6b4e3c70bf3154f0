"""Read the file that replaces a plain Worker's init container: YAML, with three Go-template variables."""

import re
from pathlib import Path
from typing import Any

import yaml

from torchrelay.model.errors import TorchrelayError
from torchrelay.model.meta import Manifest

_VARIABLES = ("MasterAddr", "InitContainerImage", "MaxTries")
_VARIABLE = re.compile(rf"\{{\{{\s*\.({'|'.join(_VARIABLES)})\s*}}}}")
_STAND_IN = "torchrelayVariable"
"""Unquoted, `{{.MaxTries}}` would be a mapping to YAML, so a plain word takes its place for the parse."""


def read_init_container_template(path: Path) -> list[Manifest]:
    """Return the file's containers, with each variable normalised to the form `{{.MasterAddr}}`."""
    try:
        text = _VARIABLE.sub(rf"{_STAND_IN}\1", path.read_text(encoding="utf-8-sig"))
        if action := re.search(r"\{\{.*?}}", text):
            known = ", ".join(f"{{{{.{name}}}}}" for name in _VARIABLES)
            raise TorchrelayError(f"{path} has {action[0][:60]}; use only {known}")
        containers = _restored(yaml.safe_load(text))
    except OSError as error:
        raise TorchrelayError(
            f"cannot read {path} ({error.strerror}); check the path and its permissions"
        ) from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise TorchrelayError(f"{path} is not valid YAML{where}; correct it") from error
    if not (isinstance(containers, list) and all(map(_is_container, containers))):
        raise TorchrelayError(
            f"{path} is not a list of containers; give each a name and an image, or write []"
        )
    return containers


def _is_container(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("name", "image"))


def _restored(value: Any) -> Any:
    if isinstance(value, str):
        return re.sub(rf"{_STAND_IN}({'|'.join(_VARIABLES)})", r"{{.\1}}", value)
    if isinstance(value, list):
        return [_restored(each) for each in value]
    if isinstance(value, dict):
        return {_restored(key): _restored(each) for key, each in value.items()}
    return value
