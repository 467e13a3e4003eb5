"""The cases of `on_each_rank.py`, on real gloo processes."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from trainkit_metrics import MetricLogger

from .. import run_python


class Group(list):
    def each(self, case, key):
        return [rank[case][key] for rank in self]

    def agreed(self, case, key):
        first, *others = self.each(case, key)
        assert others == [first] * len(others)
        return first


@pytest.fixture(scope="module", params=[2, 3])
def group(request, tmp_path_factory):
    pytest.importorskip("torch")
    ranks, store = request.param, (tmp_path_factory.mktemp("gloo") / "store").as_uri()
    script = Path(__file__).with_name("on_each_rank.py")
    with ThreadPoolExecutor(ranks) as pool:
        printed = pool.map(lambda rank: run_python(script, store, rank, ranks), range(ranks))
        return Group(json.loads(text.splitlines()[-1]) for text in printed)


def test_meters_are_matched_by_name(group):
    assert group.agreed("other_order", "means") == {"loss": 1, "acc": 100}


def test_all_get_the_union_of_the_meters(group):
    loss = {2: 1, 3: 10 / 6}[len(group)]
    assert group.agreed("extra_meter_and_empty_loader", "means") == {"loss": loss, "extra é": 7}


def test_a_second_sync_counts_nothing_again_and_the_window_stays_local(group):
    assert group.agreed("twice", "counts") == {"loss": 10 * len(group)}
    assert group.each("twice", "windows") == [{"loss": [rank] * 10} for rank in range(len(group))]


def test_epochs_between_syncs_weigh_alike(group):
    assert group.agreed("two_epochs", "means") == {"loss": 2}


def test_only_rank_0_prints_and_its_summary_is_of_all(group):
    first, *others = group.each("twice", "printed")
    assert first.startswith(f"Epoch  loss: {(len(group) - 1) / 2:.3f}")
    assert {*others, *group.each("not_synchronized", "printed")[1:]} == {""}
    assert group.each("with_a_bar", "printed") == ["bar\n"] + [""] * len(others)


def test_only_rank_0_calls_write_and_has_an_output_file(group):
    first, *others = group.each("written_and_dumped", "printed")
    assert (first, set(others)) == ("written\n" * 3 + "[0, 2]\n", {""})


def test_twenty_meters_take_one_collective_and_five_hundred_two(group):
    assert len(group.agreed("twenty", "means")) == 20
    assert group.agreed("twenty", "collectives") == 1
    assert list(group.agreed("five_hundred_on_one_rank", "means").values()) == list(range(500))
    assert group.agreed("five_hundred_on_one_rank", "collectives") == 2


def test_fractions_and_infinity_travel(group):
    means = {"half": (len(group) - 1) / 2, "bad": math.inf}
    assert group.agreed("fractions_and_nan", "means") == means
    assert group.agreed("fractions_and_nan", "counts")["half"] == len(group) / 2


def test_a_meter_synchronizes_alone(group):
    assert group.agreed("one_meter", "means") == {"x": {2: 2 / 3, 3: 8 / 6}[len(group)]}


def test_a_synchronized_state_counts_once_whichever_ranks_load_it(group):
    assert group.agreed("resumed", "means") == {"everywhere": 3, "on_rank_0": 3}


def test_a_loop_enters_a_collective_only_if_it_ends_and_should(group):
    assert group.agreed("not_synchronized", "collectives") == 0
    assert group.agreed("torchvision_with_sync", "counts") == {"loss": 3 * len(group)}


def test_without_a_process_group_a_sync_does_nothing():
    logger = MetricLogger().update(loss=1)
    before = logger.state_dict()
    logger.synchronize_between_processes()
    assert logger.state_dict() == before
