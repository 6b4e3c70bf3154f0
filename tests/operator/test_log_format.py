"""A log call's `extra` gives its fields, in both formats."""

import json
import logging
import sys

import pytest

from torchrelay.operator.informers.jobs import JobKey
from torchrelay.operator.log_format import JsonFormatter, TextFormatter


def record(message, *values, extra=None, error=None):
    return logging.getLogger().makeRecord(
        "operator", logging.INFO, "", 0, message, values, error, extra=extra
    )


def as_json(record):
    line = JsonFormatter().format(record)
    assert "\n" not in line
    return {key: value for key, value in json.loads(line).items() if key not in ("time", "level", "logger")}


@pytest.mark.parametrize(
    ("extra", "fields", "text"),
    [
        ({}, {}, ""),
        ({"job": JobKey("v1", "a", "b"), "tries": 3}, {"job": "a/b", "tries": 3}, ": job=a/b tries=3"),
        ({"message_": "x\n job=y %s"}, {"message": "x\n job=y %s"}, r": message='x\n job=y %s'"),
        ({"name_": "a", "error": OSError("no")}, {"name": "a", "error": "no"}, ": name=a error=no"),
        ({"level": "other"}, {}, ": level=other"),
    ],
)
def test_fields(extra, fields, text):
    logged = record("event", extra=extra)
    assert TextFormatter().format(logged).endswith(f" INFO event{text}")
    assert as_json(logged) == {"msg": "event", **fields}


def test_a_message_gives_no_fields():
    assert as_json(record("%s", "event: job=mine")) == {"msg": "event: job=mine"}


def test_a_traceback_stays_on_its_line():
    try:
        raise ValueError("bad")
    except ValueError:
        assert as_json(record("failed", error=sys.exc_info()))["exception"].endswith("ValueError: bad")
