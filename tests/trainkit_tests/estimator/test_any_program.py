"""Any program that is killed and resumed ends as it would have, with no warning."""

import os

import pytest

from . import programs

DRAWS = int(os.environ.get("TRAINKIT_DRAWS", 25))


@pytest.mark.parametrize("seed", range(DRAWS))
def test_it_ends_with_the_same_bits(seed, path):
    program, runs = programs.draw(seed)
    for name in program["loader"], program["validation"]:
        pytest.importorskip(programs.NEEDS.get(name, "torch"))
    assert programs.outcome(program, runs, path) == (True, []), (program, runs)
