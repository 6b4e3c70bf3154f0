"""The split of a global batch, at every size."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrelay.train.data.sharding import BatchSplit, ContiguousSharding


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.integers(1, 40), st.integers(0, 30), st.integers(1, 7), st.integers(1, 9), st.booleans())
def test_every_sample_of_a_step_counts_once_under_every_split(left, spare, ranks, largest_piece, pads):
    split = BatchSplit.of(ranks + spare, ranks, largest_piece=largest_piece)
    assert split.piece <= max(largest_piece, 1 if split.is_even else 2)
    samples = min(left, split.global_batch)
    shares = [ContiguousSharding(split, rank, pads).parts_of(samples) for rank in range(ranks)]
    assert set(map(len, shares)) == {split.accumulation if pads else split.pieces_for(samples)}

    pieces, counts = [piece for share in shares for piece in share], [0] * samples
    for places, weight in pieces:
        assert 0 < len(places) <= split.piece
        for place in places:
            counts[place] += weight / len(places) / len(pieces)
    assert counts == pytest.approx([1 / samples] * samples)
