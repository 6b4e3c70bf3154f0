"""Sets of replica indexes in a batch Job's notation, `0-3,7`, which stays short for thousands of pods."""

import re
from collections.abc import Iterable
from itertools import groupby


def format_indexes(indexes: Iterable[int]) -> str:
    runs = (
        [index for _, index in run]
        for _, run in groupby(enumerate(sorted(indexes)), lambda at: at[1] - at[0])
    )
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def parse_indexes(text: str) -> set[int]:
    runs = re.findall(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    return {index for first, last in runs for index in range(int(first), int(last or first) + 1)}
