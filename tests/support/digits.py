"""What a good run of the digits example prints."""

import re


def assert_trained(output, ranks):
    digests = dict(re.findall(rf"rank (\d+) of {ranks}: weights sha256 (\w+)", output))
    assert sorted(digests) == [str(rank) for rank in range(ranks)], output
    assert len(set(digests.values())) == 1, output
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1]) >= 95
