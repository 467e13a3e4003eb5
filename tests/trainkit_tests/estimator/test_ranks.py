"""The cases of `on_each_rank.py`, through torchrun itself."""

import json
import sys
import types

import pytest

from .. import launcher, run_python, try_python
from . import on_each_rank


@pytest.fixture(scope="module", params=[2, 3])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = try_python(*launcher(request.param), on_each_rank.__file__, folder)
    ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    assert len(ranks) == request.param, done.stderr
    return types.SimpleNamespace(done=done, each=lambda case: [rank[case] for rank in ranks])


@pytest.mark.parametrize("name", on_each_rank.ESTIMATORS)
def test_the_ranks_match_one_process_with_their_batches_joined(run, name):
    (history, weights), *others = run.each(name)
    assert others == [[history, weights]] * len(others)
    expected_history, expected_weights = on_each_rank.train(name, 6)
    # Equal validation losses also show that each of the 10 samples was counted once.
    assert history == [pytest.approx(epoch, rel=1e-5) for epoch in expected_history]
    assert weights == pytest.approx(expected_weights, abs=1e-5)


def test_the_ranks_share_out_a_pass(run):
    for shares in zip(*run.each("shares")):
        assert sorted(i for share in shares for i in share) == list(range(12))
        assert len(set(map(len, shares))) == 1


@pytest.mark.parametrize(
    ("case", "steps"), [("one more batch", 10), ("one stops", 3), ("one stops later", 5)]
)
def test_the_ranks_end_an_epoch_and_a_run_together(run, case, steps):
    assert set(run.each(case)) == {steps}


def test_gradients_are_shared_once_an_update(run):
    assert set(run.each("exchanges")) == {2}


def test_all_validate_with_the_same_statistics_and_only_those_with_rows_log_it(run):
    means, rows = zip(*run.each("after validation"))
    assert means == (means[0],) * len(means)
    assert rows == ([], *[[3]] * (len(rows) - 1))


def test_a_loop_of_ones_own_resumes_with_each_ranks_part(run):
    resumed, alone = zip(*run.each("own loop"))
    assert resumed == alone
    assert resumed[0][0] == resumed[1][0]
    assert resumed[0][1] != resumed[1][1]


def test_rank_0_alone_has_a_bar(run):
    first, *others = run.each("bar")
    assert (first, set(others)) == (5, {0})
    assert "Warning" not in run.done.stderr.split("Traceback")[0]


def test_a_rank_that_fails_ends_the_run(run):
    assert run.done.returncode != 0
    assert "FloatingPointError: The loss is nan at step 3" in run.done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
@pytest.mark.parametrize("own_group", [False, True])
def test_no_gloo_thread_is_left_to_abort_the_exit(own_group, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import atexit, contextlib, os, pathlib, torch, trainkit_estimator as kit
def report():
    names = []
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # tqdm's is ending now.
            names.append(pathlib.Path("/proc/self/task", thread, "comm").read_text())
    print("left" if any("gloo" in name for name in names) else "ended", flush=True)
atexit.register(report)
if {own_group}:
    import torch.distributed.nn
    torch.distributed.init_process_group("gloo")
kit.Trainer(1, checkpoint_path="run.pt")(torch.nn.Linear(1, 1), None, [torch.ones(1, 1)])
if {own_group}:
    torch.distributed.destroy_process_group()
""")
    assert run_python(*launcher(2), "script.py", cwd=tmp_path).count("ended") == 2
