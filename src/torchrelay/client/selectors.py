"""Kubernetes' label selectors, such as `sweep=lr,seed in (1,2),!draft`."""

import re
from collections.abc import Callable, Mapping

from torchrelay.model.errors import TorchrelayError
from torchrelay.model.validation import is_label_value, is_qualified_name

Test = Callable[[Mapping[str, str]], bool]

_KEY = r"(?P<key>[^\s!=(),]+)"
_FORMS = (
    rf"(?P<negated>!)?\s*{_KEY}",
    rf"{_KEY}\s*(?:(?P<negated>!)=|==?)\s*(?P<values>[^\s,]*)",
    rf"{_KEY}\s+(?P<negated>not)?in\s*\((?P<values>[^()]+)\)",
)


def read_selector(text: str) -> Test:
    """An empty one is refused: from an unset shell variable, it would select every job."""
    tests = [_read_term(term.strip(), text) for term in re.split(r",(?![^()]*\))", text)]
    return lambda labels: all(test(labels) for test in tests)


def _read_term(term: str, selector: str) -> Test:
    if found := next(filter(None, (re.fullmatch(form, term) for form in _FORMS)), None):
        key, negated, listed = found["key"], bool(found["negated"]), found.groupdict().get("values")
        values = [value.strip() for value in (listed or "").split(",")]
        if is_qualified_name(key) and all(map(is_label_value, values)):
            return lambda labels: (key in labels and (listed is None or labels[key] in values)) != negated
    raise TorchrelayError(f"{selector!r} is not a label selector; write one like sweep=lr or 'seed in (1,2)'")
