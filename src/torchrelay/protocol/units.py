"""The one grammar for durations: Go's, which kubectl users know, with `d` for days."""

import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = rf"(\d{{1,12}}(?:\.\d*)?|\.\d+)({'|'.join(_SECONDS)})"


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as `90s`, `10m` or `2h22m`. Only zero may omit the unit."""
    if text != "0" and not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError(f"{text!r} is not a duration; write one like 30s, 10m or 2h30m")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_PART, text))
