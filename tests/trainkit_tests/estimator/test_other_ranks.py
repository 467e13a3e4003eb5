"""Programs that are drawn at random come back on 2, 3, 1 and 2 ranks, and use each sample once."""

import collections
import json

import pytest

from . import on_other_ranks
from .on_other_ranks import DRAWS, EPOCHS, STAGES, draw


@pytest.fixture(scope="module")
def stages(forks, tmp_path_factory):
    """A function that returns what a case gave, for each stage and rank."""

    def of(case):
        if str(case) not in results[0][0]:
            pytest.skip("needs trainkit_chunks")
        return [[rank[str(case)] for rank in stage] for stage in results]

    folder, results = tmp_path_factory.mktemp("other ranks"), []
    for stage, ranks in enumerate(STAGES):
        forks.run(on_other_ranks.__file__, folder, stage, ranks=ranks)
        files = sorted(folder.glob(f"{stage} *.json"))
        results.append([json.loads(file.read_text()) for file in files])
    return of


def rows_by_epoch(runs):
    epochs = collections.defaultdict(list)
    for run in runs:
        for epoch, rows in run["seen"]:
            epochs[epoch] += rows
    return epochs


@pytest.mark.parametrize("seed", range(DRAWS))
def test_each_sample_comes_once_or_the_user_is_told(stages, seed):
    program, runs = draw(seed), [run for stage in stages(seed) for run in stage]
    kind, size = program["loader"], program["size"]
    epochs, told = rows_by_epoch(runs), [message for run in runs for message in run["told"]]
    assert sorted(epochs) == list(range(1, EPOCHS + 1))
    draws = [number for run in runs for number in run["draws"]]
    assert len(set(draws)) == len(draws)
    if kind == "other":
        assert told or not any(program["steps"])
        assert not told or any("may repeat or be missed" in message for message in told)
        return
    assert told == []
    slack = 0 if program["is_alike"] else max(STAGES) - 1  # The padding, or the tail.
    if kind == "stream by count":  # Its passes run on through the epochs.
        counts = collections.Counter(row for rows in epochs.values() for row in rows)
        assert max(counts.values()) - min(counts[row] for row in range(size)) <= 1
        return
    for rows in epochs.values():
        assert len(rows) - len(set(rows)) <= (slack if kind in on_other_ranks.EXACT[:3] else 0)
        assert size - len(set(rows)) <= (4 * slack if kind == "ours by count" else slack)
        assert kind.startswith(("ours", "stream")) or len(set(rows)) == size
    if program["loop"] == "trainer":
        means = [sum(rows) / len(rows) for rows in epochs.values()]
        assert [epoch["train_row"] for epoch in runs[-1]["history"]] == pytest.approx(means)
    if program["is_alike"] and kind != "chunks":
        alone = on_other_ranks.run(program, None, 6, None)
        assert runs[-1]["weights"] == pytest.approx(alone["weights"], abs=1e-5)


def test_the_ranks_that_remain_keep_their_own_parts_and_rank_0_logs_it(stages):
    _, three, _, two = stages("own parts")
    assert [[run["rank"] for run in stage] for stage in (three, two)] == [[0, 1, None], [0, None]]
    assert [run["steps"] for run in three] == [[3, 4]] * 3
    assert three[0]["logged"][0].startswith("The world size was 2, and is now 3. All ranks")
    assert [run["logged"] for run in three[1:]] == [[], []]
