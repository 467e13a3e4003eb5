"""Any program that is killed and resumed ends as it would have, or is told that it does not."""

import os

import pytest

from . import programs

DRAWS = int(os.environ.get("TRAINKIT_DRAWS", 60))


@pytest.mark.parametrize("seed", range(DRAWS))
def test_it_ends_with_the_same_bits_or_a_warning(seed, path):
    program, runs = programs.draw(seed)
    for name in program["loader"], program["validation"]:
        pytest.importorskip(programs.NEEDS.get(name, "torch"))
    is_equal, told = programs.outcome(program, runs, path)
    assert is_equal or told, (program, runs)
    assert not told or program["loader"] in programs.STREAMS, (program, runs, told)
