"""A history as one HTML page, which needs no other file, no network and no script."""

from datetime import datetime, timezone
from statistics import median
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from torchrelay.cli.history import figures
from torchrelay.cli.history.chart import chart_of
from torchrelay.cli.history.styled import styled_lines
from torchrelay.cli.history.units import percent
from torchrelay.explain.ledger import JobHistory
from torchrelay.model.history import Excerpt
from torchrelay.model.text import count, printable
from torchrelay.model.units import parse_indexes
from torchrelay.model.units import precise_duration as duration


class Headline(NamedTuple):
    title: str
    figure: str
    detail: str


def render(history: JobHistory) -> str:
    """Every value is made printable and then escaped, and the template exempts none."""
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=count, duration=duration, styled_lines=styled_lines, utc=_utc, whose=_whose
    )
    return environment.get_template("page.html").render(
        history=history,
        headlines=_headlines(history),
        chart=chart_of(history),
        about_earlier=figures.about_earlier(history),
        ledger=figures.ledger(history),
        total=figures.ledger_total(history),
        meanings=figures.MEANINGS,
        attempts=figures.attempts(history),
    )


def _headlines(history: JobHistory) -> list[Headline]:
    seconds, total = history.seconds, figures.ledger_total(history)
    wall_time = Headline("Wall time", total.time, total.gpu_time and f"{total.gpu_time} of GPU time")
    if not history.attempts:
        return [wall_time]
    lost = seconds.hung + seconds.restarting + seconds.redone
    restarts = [each.seconds.restarting for each in history.attempts if each.seconds.restarting]
    scope = f"the last {len(restarts)}" if history.earlier.attempts else len(restarts)
    causes = ", ".join(f"{times:,} {kind}" for kind, times in figures.cause_counts(history))
    share = percent(seconds.training / (seconds.total or 1))
    training = Headline("Training", share, f"{duration(seconds.training)} of {total.time}")
    if not figures.is_training_known(history):
        training = Headline("Training", "unknown", f"no step seen in {total.time}")
    return [
        training,
        *([Headline("GPU time", total.gpu_time, f"in {total.time} of wall time")] if total.gpu_time else []),
        Headline("Attempts", f"{figures.attempt_count(history):,}", causes or "no fault"),
        Headline("Time lost", duration(lost), "hung, restarting or redone"),
        Headline(
            "Restart",
            duration(median(restarts)) if restarts else "none",
            f"median of {scope}; longest {duration(max(restarts))}" if len(restarts) > 1 else "",
        ),
    ]


def _utc(moment: datetime) -> str:
    return moment.astimezone(timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")


def _whose(excerpt: Excerpt) -> str:
    ranks = len(parse_indexes(excerpt.ranks))
    return f"ranks {excerpt.ranks}" if ranks > 1 else f"rank {excerpt.ranks}" if ranks else "the pod"
