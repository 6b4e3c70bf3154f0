"""Whether a page's sample of output is what a command really printed.

The sample is any stretch of whole lines. A number or a time stands for any other, and a run of spaces for any
other. `...` stands for any text within a line, and alone on its line for any lines. Words must be the same.
"""

import re

_NUMBER = r"\d+(?:[.,:]\d+)*"
_QUANTITY = re.compile(rf"(?:{_NUMBER}(?: ?(?:ms|min|[smhd])(?![A-Za-z]))?)+")


def first_mismatch(sample, output, *, varying=None):
    """The first line of `sample` that `output` lacks, or None. What matches `varying` may differ too."""
    real = "".join(f"{_essence(line, varying)}\n" for line in output.splitlines())
    pattern = "^"
    for line in sample.splitlines():
        if line.strip() == "...":
            pattern += r"(?:.*\n)*?"
        else:
            pattern += ".*".join(map(re.escape, re.split(r" ?\.\.\. ?", _essence(line, varying)))) + r"\n"
        if not re.search(pattern, real, re.MULTILINE):
            return line
    return None


def _essence(line, varying):
    if varying:
        line = re.sub(varying, "\N{OBJECT REPLACEMENT CHARACTER}", line)
    return " ".join(_QUANTITY.sub("0", line).split())
