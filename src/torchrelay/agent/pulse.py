"""The bundle's `pulse` command: how far each running rank is now. It disturbs none of them."""

from __future__ import annotations

import json
import time
from contextlib import closing, suppress
from pathlib import Path

from torchrelay.agent.rank import RankFolder
from torchrelay.protocol.shared_progress import SharedProgress


def print_pulses(scratch: str) -> None:
    pulses = []
    for folder in RankFolder.all_in(Path(scratch)):
        with suppress(OSError, ValueError), closing(
            SharedProgress(str(folder.board))
        ) as board:  # The attempt may end.
            reading, timing = board.read(), board.stopwatch.read()
            last = max(timing.advanced_at, timing.last_optimizer_step_at)
            if folder.running.exists():
                pulses.append(
                    {
                        "rank": folder.rank,
                        "step": reading.step,
                        "optimizerSteps": reading.optimizer_steps,
                        "phase": reading.phase,
                        "quietSeconds": round(time.monotonic() - last, 3) if last else None,
                    }
                )
    print(json.dumps(pulses))
