"""What the ranks of a drill have told so far."""

from collections import defaultdict, deque

from torchrelay.wire.marks import Save, Start, Step, read_mark

_LOG_LINES = 30
_LINE_CHARACTERS = 500


class Journal:
    """Pods' lines may come in any order, and some twice after a lost connection."""

    def __init__(self) -> None:
        self.steps: dict[int, list[Step]] = {}
        """Rank 0's, by attempt."""
        self.first_steps: defaultdict[int, dict[int, Step]] = defaultdict(dict)
        """By attempt, then by rank."""
        self.starts: dict[int, Start] = {}
        self.save: Save | None = None
        self.log: deque[str] = deque(maxlen=_LOG_LINES)

    def read(self, source: str, line: bytes) -> None:
        own, mark = read_mark(line)
        if mark:
            self.add(mark)
        # Of a progress bar, only its last state.
        if text := own.decode(errors="replace").rstrip().rpartition("\r")[2]:
            self.log.append(f"[{source}] {text[:_LINE_CHARACTERS]}")

    def add(self, mark: Step | Start | Save) -> None:
        if isinstance(mark, Start):
            self.starts[mark.attempt] = mark
        elif isinstance(mark, Save):
            self.save = self.save or mark
        else:
            self.first_steps[mark.attempt].setdefault(mark.rank, mark)
            if mark.rank == 0 and mark.number > self.count(mark.attempt):
                self.steps.setdefault(mark.attempt, []).append(mark)

    def count(self, attempt: int) -> int:
        return self.steps[attempt][-1].number if attempt in self.steps else 0

    def successor(self, attempt: int) -> int | None:
        """The next one that took a step."""
        return min((each for each in self.steps if each > attempt), default=None)
