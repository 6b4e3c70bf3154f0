"""Build a drill's job: the one that `run` would create, isolated from any real one."""

import math
import time
from collections.abc import Sequence
from pathlib import PurePath

from msgspec.structs import replace

from torchrelay.drill.trials import PLANNED_FAULTS
from torchrelay.jobspec.builder import BuiltJob
from torchrelay.jobspec.options import OutputLocation
from torchrelay.model.options import PREFIX
from torchrelay.model.validation import as_job_name, with_random_suffix
from torchrelay.protocol.drill_markers import PLANNED, SUDDEN, UNDISTURBED
from torchrelay.protocol.variables import (
    DRILL_VARIABLE,
    FRESH_VARIABLE,
    OUTPUT_VARIABLE,
    RESUME_FROM_VARIABLE,
    SAFEGUARD_VARIABLE,
)

HANG_ANNOTATION = f"{PREFIX}hang-after"

_STEM_CHARACTERS = 30
_WAITS_PER_FAULT = 4
_TTL_SECONDS = 600
_LONGEST_SECONDS = 30 * 86400


def for_drill(
    job: BuiltJob,
    faults: Sequence[str],
    *,
    stem: str,
    timeout: float,
    keep: bool,
    overwrite: bool,
    inherited_output: str,
) -> BuiltJob:
    """Return the job with a new name and output.

    Its deadline and TTL clean up after a drill that is killed.
    """
    given = job.args
    stem = as_job_name(stem or PurePath(given.script[0]).stem)[:_STEM_CHARACTERS].rstrip("-")
    name = with_random_suffix(f"{stem}-drill-")
    first_fault = UNDISTURBED if not faults else PLANNED if faults[0] in PLANNED_FAULTS else SUDDEN
    # The last two would let it take over another job's directory. Empty, they override what it inherits.
    own = {DRILL_VARIABLE: first_fault, FRESH_VARIABLE: "", RESUME_FROM_VARIABLE: ""}
    env = [each for each in given.env if each[0] not in (*own, SAFEGUARD_VARIABLE, OUTPUT_VARIABLE)]
    env += own.items()
    if not overwrite:
        env.append((SAFEGUARD_VARIABLE, f"{time.time():.3f}"))
    if not given.output and (output := dict(given.env).get(OUTPUT_VARIABLE) or inherited_output):
        env.append((OUTPUT_VARIABLE, OutputLocation("", output).of(name)))
    return BuiltJob(
        replace(
            given,
            name=name,
            env=env,
            annotation=[each for each in given.annotation if each[0] != HANG_ANNOTATION],
            hang_after="",
            retry=len(faults),
            running_timeout=math.ceil(min(timeout * _WAITS_PER_FAULT * (len(faults) + 1), _LONGEST_SECONDS)),
            ttl_after_finished=0 if keep else _TTL_SECONDS,
            clean_task_policy="None",
        )
    )


def hang_after(job: BuiltJob) -> str:
    """Return the user's --hang-after, or an empty string if it is off."""
    return job.args.hang_after or dict(job.args.annotation).get(HANG_ANNOTATION, "")
