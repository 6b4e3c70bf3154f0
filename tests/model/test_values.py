"""Durations, index sets and merge patches."""

import pytest

from torchrelay.model.patch import merge_patch, replacing_patch
from torchrelay.model.units import format_indexes, parse_indexes, short_duration
from torchrelay.protocol.units import parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"), [("0", 0), ("5s", 5), ("2h22m", 8520), ("1.5m", 90), ("250ms", 0.25)]
)
def test_durations_are_read_as_go_reads_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "10", "-1s", "m", "1 s", "1w", "5s\n"])
def test_what_is_no_duration_gets_an_example(text):
    with pytest.raises(ValueError, match="write one like 30s"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0s"), (59.9, "59s"), (60, "1m"), (7199, "1h"), (4e7, "1y")]
)
def test_a_short_duration_is_one_unit_cut_down(seconds, text):
    assert short_duration(seconds) == text


def test_a_merge_patch_merges_mappings_removes_nulls_and_replaces_lists():
    target = {"a": {"b": 1, "c": 2}, "d": [1, 2]}
    assert merge_patch(target, {"a": {"b": None, "e": {"f": None}}, "d": [3]}) == {
        "a": {"c": 2, "e": {}},
        "d": [3],
    }
    assert target == {"a": {"b": 1, "c": 2}, "d": [1, 2]}


@pytest.mark.parametrize(("indexes", "text"), [(set(), ""), ({4}, "4"), ({0, 1, 2, 5, 9, 10}, "0-2,5,9-10")])
def test_indexes_are_written_in_runs(indexes, text):
    assert (format_indexes(indexes), parse_indexes(text)) == (text, indexes)


def test_a_replacing_patch_leaves_nothing_of_the_old():
    old, new = {"a": {"b": 1, "c": 2}, "d": 3}, {"a": {"c": {"e": 4}}}
    assert merge_patch(old, replacing_patch(old, new)) == new
