"""Any program that is stopped and resumed ends as it would have, on each rank, with no warning."""

import json
import os
from pathlib import Path

import pytest

from . import programs
from .models import DEVICE
from .restarts import Script

DRAWS = int(os.environ.get("TRAINKIT_DRAWS", 25))
ON_EACH_RANK = """
    sys.path.insert(0, sys.argv[1])
    from trainkit_tests.estimator import programs

    for seed in json.loads(CASE):
        signal.alarm(60)
        outcome = programs.outcome(*programs.draw(seed), pathlib.Path(f"{seed}.pt"))
        pathlib.Path(f"{seed} {RANK}.json").write_text(json.dumps(outcome))
"""


@pytest.fixture(scope="module")
def on_two_ranks(forks, tmp_path_factory):
    """A function that gives a seed's outcome on each rank. One pair of processes runs them all."""

    def outcomes(seed):
        files = [folder / f"{seed} {rank}.json" for rank in (0, 1)]
        if not all(map(Path.exists, files)):  # An earlier program may have ended the processes.
            later = [other for other in range(seed, DRAWS) if can_run_on_two_ranks(other)]
            tests = Path(__file__).parents[2]
            done = script.start(json.dumps(later), arguments=[tests], ranks=2)
            assert all(map(Path.exists, files)), done.stderr
        return [json.loads(file.read_text()) for file in files]

    folder = tmp_path_factory.mktemp("programs")
    script = Script(forks, folder / "run.pt", ON_EACH_RANK)
    return outcomes


def can_run_on_two_ranks(seed):
    program, _ = programs.draw(seed)
    return (
        program["ranks"] == 2 and DEVICE.type == "cpu" and not programs.missing_libraries(program)
    )


@pytest.mark.parametrize("seed", range(DRAWS))
def test_it_ends_with_the_same_bits(seed, path, request):
    program, runs = programs.draw(seed)
    if missing := programs.missing_libraries(program):
        pytest.skip(f"needs {missing[0]}")
    if can_run_on_two_ranks(seed):
        outcomes = request.getfixturevalue("on_two_ranks")(seed)
    else:
        outcomes = [programs.outcome(program, runs, path)]
    assert outcomes == [[True, []]] * len(outcomes), (program, runs)
