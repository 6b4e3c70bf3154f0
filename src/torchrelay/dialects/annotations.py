"""Refuse a misspelt `torchrelay/` annotation, which would otherwise be ignored in silence.

Only clients check this. A stored job may carry a newer release's annotation, and must keep running.
"""

from collections.abc import Iterable

from torchrelay.model import job, options
from torchrelay.model.errors import InvalidJob
from torchrelay.model.options import PREFIX
from torchrelay.model.schema import subfield, suggestion

KNOWN = (
    job.SUPERVISE_ANNOTATION,
    *(PREFIX + name for name in options.NAMES),
    job.OUTPUT_ANNOTATION,
    job.LOGDIR_ANNOTATION,
    job.TENSORBOARD_IMAGE_ANNOTATION,
    job.SUSPEND_ANNOTATION,
)


def check_annotations(keys: Iterable[str]) -> None:
    """Raise InvalidJob for an unknown name under our prefix, or one of our names under a misspelt prefix."""
    names = [key.removeprefix(PREFIX) for key in KNOWN]
    for key in keys:
        prefix, _, name = key.rpartition("/")
        is_near = name in names and suggestion(prefix, [PREFIX[:-1]]).endswith("?")
        if key not in KNOWN and (key.startswith(PREFIX) or is_near):
            advice = suggestion(name, names).replace("mean '", f"mean '{PREFIX}")
            raise InvalidJob(subfield("metadata.annotations", key), f"unknown annotation; {advice}")
