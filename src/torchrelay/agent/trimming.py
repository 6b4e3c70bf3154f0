"""Keep a report within what the coordinator accepts, however many ranks have however much to say."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

from torchrelay.agent.transcript import last_lines
from torchrelay.protocol.messages import MAX_REPORT_BYTES, Report, Tail, encode

_TEXT_CHARACTERS = 4096
_CHARACTERS_PER_FRAME = 64
_CHARACTERS_PER_GROUP = 16
_MIN_CHARACTERS = 64


def encode_within_limit(report: Report) -> bytes:
    """Texts get shorter first. Only then are ranks left out, those that ended well before the others."""
    # Starting near the answer keeps a large report from holding up the agent's loop.
    ranks = min(report.ranks, MAX_REPORT_BYTES // _MIN_CHARACTERS)
    characters = min(_TEXT_CHARACTERS, MAX_REPORT_BYTES // ranks)
    while len(line := encode(_trim(report, characters, ranks))) >= MAX_REPORT_BYTES:
        if characters > _MIN_CHARACTERS:
            characters //= 2
        else:
            ranks //= 2
    return line


def _trim(report: Report, characters: int, ranks: int) -> Report:
    endings = report.endings
    if len(endings) > ranks:
        endings = sorted(endings, key=lambda each: (each.exit_code == 0, not each.signal))[:ranks]
    tails = report.progress.tails
    if len(tails) > ranks:
        failed = {each.rank for each in endings if each.exit_code != 0}
        tails = sorted(tails, key=lambda each: each.rank not in failed)[:ranks]
    depth = characters // _CHARACTERS_PER_FRAME
    return replace(
        report,
        cold_reason=report.cold_reason[:_TEXT_CHARACTERS],
        endings=[
            replace(
                each,
                error=each.error[:characters],
                error_type=each.error_type[:characters],
                detail=each.detail[:characters],
                place=each.place[-characters:],
                traceback=each.traceback[-characters:],
            )
            for each in endings
        ],
        stacks=report.stacks
        and [
            replace(
                each,
                frames=[frame[-characters:] for frame in each.frames[:depth]],
                text="",
                collectives=dict(islice(each.collectives.items(), characters // _CHARACTERS_PER_GROUP)),
            )
            for each in report.stacks[:ranks]
        ],
        kept_files=[each[-_TEXT_CHARACTERS:] for each in report.kept_files],
        ungrouped_ranks=report.ungrouped_ranks[:ranks],
        progress=replace(
            report.progress,
            ranks=report.progress.ranks[:ranks],
            tails=[Tail(each.rank, last_lines(each.text, characters)) for each in tails],
        ),
    )
