"""What `why` and `history` say of an attempt besides its cause."""

from torchrelay.model.history import AttemptRecord
from torchrelay.model.supervision import DIVERGED
from torchrelay.protocol.messages import started_over

AFTER_DIVERGENCE = "lower the learning rate or clip the gradients, and --resume-from an earlier step"


def notes_on(record: AttemptRecord) -> list[str]:
    """Return clauses that can follow the attempt's number."""
    cause, failure, notes = record.cause, record.save_failure, []
    if record.kept_files:
        notes.append(f"it {started_over(record.kept_files)}")
    if failure and not (cause and cause.lost_steps and failure.step > (record.saved_step or 0)):
        notes.append(failure.message)
    if cause and cause.kind == DIVERGED:
        notes.append(f"if it diverges again, {AFTER_DIVERGENCE}")
    return notes
