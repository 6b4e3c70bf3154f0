"""The split of a global batch, at every size."""

from itertools import islice

from hypothesis import given, settings
from hypothesis import strategies as st

from torchrelay.train.data.batch_samplers import GlobalBatches, Split


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.integers(1, 90), st.integers(0, 30), st.integers(1, 7), st.integers(1, 9), st.booleans())
def test_every_split_gives_the_same_steps(samples, spare, ranks, largest_piece, drop_last):
    global_batch = ranks + spare
    split = Split.of(global_batch, ranks, largest_piece=largest_piece)
    assert split.piece <= max(largest_piece, 1 if split.is_even else 2)
    samplers = [GlobalBatches(range(samples), split, rank, drop_last=drop_last) for rank in range(ranks)]
    assert {len(list(each)) for each in samplers} == {len(samplers[0])}

    readers = list(map(iter, samplers))
    for start in range(0, samples, global_batch):
        wanted = list(range(samples))[start : start + global_batch]
        pieces = [piece for each in readers for piece in islice(each, split.accumulation)]
        seen = sorted(number for piece in pieces for number in piece)
        assert all(0 < len(piece) <= split.piece for piece in pieces)
        if len(wanted) == global_batch:
            assert seen == wanted
        elif drop_last:
            assert not seen
        else:
            assert (sorted(set(seen)), len(seen)) == (wanted, max(len(wanted), len(pieces)))
