"""Find the rank that the others wait for in a hang.

Where a rank waits says little: under NCCL a collective returns at once, and the rank blocks at its next read
from the GPU. So the counts of collectives decide. Among the ranks that they leave, and that do not appear to
wait, the counts of steps do.
"""

import re
from collections.abc import Sequence

from torchrelay.protocol.messages import STOPPED, UNANSWERED, RankProgress, Stack

_IN_TORCH_DISTRIBUTED = re.compile(r"torch/(distributed|autograd|nn/parallel)/")


def find_culprit(stacks: Sequence[Stack]) -> Stack | None:
    """Return the one rank that holds up the others, or None on a tie."""
    for problem in (STOPPED, UNANSWERED):
        if stuck := next((stack for stack in stacks if stack.problem == problem), None):
            return stuck
    ahead, behind = _compare_collectives(stacks)
    if behind:
        # A rank that is behind in one group may itself be waiting in another.
        suspects = [stack for stack in stacks if stack.rank not in ahead and stack.rank in behind]
        suspects = [stack for stack in suspects if not is_waiting(stack)] or suspects
    elif are_all_in_one_collective(stacks):
        return None
    else:
        suspects = [stack for stack in stacks if not is_waiting(stack)]
    if slowest := with_fewest_steps([stack.progress for stack in suspects if stack.progress], len(suspects)):
        suspects = [stack for stack in suspects if stack.rank in slowest]
    return suspects[0] if len(suspects) == 1 and suspects[0].frames else None


def late_ranks(stacks: Sequence[Stack]) -> set[int]:
    """Return the ranks that have not joined a collective which another has started."""
    return _compare_collectives(stacks)[1]


def are_all_in_one_collective(stacks: Sequence[Stack]) -> bool:
    """Return whether a collective does not finish, though no rank is missing from it."""
    is_known = len(stacks) > 1 and all(stack.collectives for stack in stacks)
    return is_known and any(stack.in_flight is not False for stack in stacks) and not late_ranks(stacks)


def is_waiting(stack: Stack) -> bool:
    """Return whether the rank appears to wait for its peers."""
    return stack.in_flight or bool(stack.frames and _IN_TORCH_DISTRIBUTED.search(stack.frames[0]))


def with_fewest_steps(ranks: Sequence[RankProgress], expected: int) -> set[int]:
    """Return the ranks with the fewest steps, if all `expected` ones take steps and some differ."""
    reported = {each.rank: each.step for each in ranks if each.step is not None}
    counted = {each.rank: each.optimizer_steps for each in ranks if each.optimizer_steps}
    for steps in (reported, counted):
        if len(steps) == expected and len(set(steps.values())) > 1:
            fewest = min(steps.values())
            return {rank for rank, step in steps.items() if step == fewest}
    return set()


def _compare_collectives(stacks: Sequence[Stack]) -> tuple[set[int], set[int]]:
    """Return the ranks that are ahead of a peer in some process group, and those that are behind one."""
    groups: dict[str, dict[int, int]] = {}
    for stack in stacks:
        for name, count in stack.collectives.items():
            groups.setdefault(name, {})[stack.rank] = count
    ahead: set[int] = set()
    behind: set[int] = set()
    for counts in groups.values():
        fewest, most = min(counts.values()), max(counts.values())
        ahead.update(rank for rank, count in counts.items() if count > fewest)
        behind.update(rank for rank, count in counts.items() if count < most)
    return ahead, behind
