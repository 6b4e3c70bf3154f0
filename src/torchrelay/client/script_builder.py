"""The builder of `run`'s jobs."""

from collections.abc import Sequence

from torchrelay.client.builder import PyTorchJobBuilder
from torchrelay.dialects.script import script_arguments


class ScriptJobBuilder(PyTorchJobBuilder):
    """What it builds runs on this machine. `shipping.job.ship` makes that fit for a cluster."""

    def __init__(self, script: str, arguments: Sequence[str] = ()) -> None:
        super().__init__()
        self._arguments = script_arguments(script, arguments)

    def worker_range(self, sizes: tuple[int, int]) -> "ScriptJobBuilder":
        """The fewest and the most pods (`--workers MIN:MAX`). A fewest of zero means a fixed size."""
        self._arguments.min_workers, self._arguments.workers = sizes
        return self
