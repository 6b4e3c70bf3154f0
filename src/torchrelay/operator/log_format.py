"""The operator's log formats: text, or one JSON object per line.

Code logs a fixed message, and gives its fields as `extra`: `log.warning("will retry", extra={"job": key})`.
`logging` reserves `name` and `message`, so those fields are written `name_` and `message_`.
"""

import json
import logging
from datetime import datetime, timezone

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_QUOTED_FIELDS = ("message", "pod_uid")
"""These hold text from users or agents, which must not be able to start a line of its own."""


def configure_logs(level: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    logging.basicConfig(level=level, handlers=[handler])
    logging.captureWarnings(True)


class TextFormatter(logging.Formatter):
    """Formats a record as `TIME LEVEL message: field=value ...`."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        pairs = [
            f"{name}={value!r}" if name in _QUOTED_FIELDS else f"{name}={value}"
            for name, value in _fields(record).items()
        ]
        return f"{line}: {' '.join(pairs)}" if pairs else line


class JsonFormatter(logging.Formatter):
    """Formats a record as a JSON object with `time`, `level`, `logger`, `msg` and the record's fields."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "msg": record.getMessage(),
        }
        fields = _fields(record)
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry | fields | entry)  # These four come first, and no field replaces them.


def _fields(record: logging.LogRecord) -> dict[str, str | int]:
    """Return what the log call gave as `extra`."""
    return {
        name.removesuffix("_"): value if isinstance(value, str | int) else str(value)
        for name, value in vars(record).items()
        if name not in _STANDARD_ATTRIBUTES
    }
