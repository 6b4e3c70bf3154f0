"""Collect the markers that a drill's ranks print."""

from collections import defaultdict, deque
from itertools import chain

from torchrelay.protocol.drill_markers import Mark, Save, Sketch, Start, Step, min_hash, read_mark

_LOG_LINES = 30
_LINE_CHARACTERS = 500


class Journal:
    """The markers so far. Pods' lines may come in any order, and some twice after a lost connection."""

    def __init__(self) -> None:
        self.steps: dict[int, list[Step]] = {}
        """Rank 0's, by attempt."""
        self._steps_by_rank: defaultdict[tuple[int, int], dict[int, Step]] = defaultdict(dict)
        self._sketches: defaultdict[tuple[int, int], dict[int, Sketch]] = defaultdict(dict)
        self._merged: dict[tuple[int, int], Sketch] = {}
        self.starts: dict[int, Start] = {}
        self.save: Save | None = None
        self.log: deque[str] = deque(maxlen=_LOG_LINES)

    @property
    def saves_on_request(self) -> bool:
        return any(start.saves_on_request for start in self.starts.values())

    def read(self, source: str, line: bytes) -> None:
        own, mark = read_mark(line)
        if mark:
            self.add(mark)
        # Of a progress bar, only its last state.
        if text := own.decode(errors="replace").rstrip().rpartition("\r")[2]:
            self.log.append(f"[{source}] {text[:_LINE_CHARACTERS]}")

    def add(self, mark: Mark) -> None:
        if isinstance(mark, Start):
            self.starts[mark.attempt] = mark
        elif isinstance(mark, Save):
            self.save = self.save or mark
        elif isinstance(mark, Sketch):
            self._sketches[mark.attempt, mark.number][mark.rank] = mark
        else:
            self._steps_by_rank[mark.attempt, mark.number].setdefault(mark.rank, mark)
            if mark.rank == 0 and mark.number > self.count(mark.attempt):
                self.steps.setdefault(mark.attempt, []).append(mark)

    def by_rank(self, attempt: int, number: int = 1) -> dict[int, Step]:
        """Return a step of each rank that has reported it."""
        return self._steps_by_rank[attempt, number]

    def world_size(self, attempt: int) -> int | None:
        """Return the attempt's world size, or None if the job's agent is too old to send sketches."""
        return next((each.world_size for each in self._sketches[attempt, 1].values()), None)

    def merged(self, attempt: int, number: int) -> Sketch | None:
        """Return the sketch of the whole model and the global batch, once all ranks have sent theirs."""
        if known := self._merged.get((attempt, number)):
            return known
        parts = list(self._sketches[attempt, number].values())
        if not parts or len(parts) < parts[0].world_size:
            return None
        previous = self._sketches[attempt, number - 1]
        if any(each.before is None and each.rank not in previous for each in parts):
            return None
        before = (previous[each.rank].after if each.before is None else each.before for each in parts)
        self._merged[attempt, number] = parts[0]._replace(
            shapes=min_hash(chain.from_iterable(each.shapes for each in parts)),
            before=min_hash(chain.from_iterable(before)),
            after=min_hash(chain.from_iterable(each.after for each in parts)),
            samples=min_hash(chain.from_iterable(each.samples for each in parts)),
            begins_epoch=any(each.begins_epoch for each in parts),
            is_synthetic=any(each.is_synthetic for each in parts),
        )
        return self._merged[attempt, number]

    def count(self, attempt: int) -> int:
        return self.steps[attempt][-1].number if attempt in self.steps else 0

    def furthest(self, attempt: int) -> Step:
        """Return the attempt's last step on any rank. A fault may end rank 0 before it has reported that."""
        step = self.steps[attempt][-1]
        while later := self.by_rank(attempt, step.number + 1):
            step = later[min(later)]
        return step

    def successor(self, attempt: int) -> int | None:
        """Return the next attempt that took a step."""
        return min((each for each in self.steps if each > attempt), default=None)
