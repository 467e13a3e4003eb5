"""The cases of `on_each_rank.py`: on two ranks through torchrun itself, and on three forks."""

import json
import re
import sys
import types

import pytest

from .. import launcher, run_python, try_python
from . import on_each_rank


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    if request.param == 2:
        done = try_python(*launcher(2), on_each_rank.__file__, folder)
    else:
        done = request.getfixturevalue("forks").attempt(on_each_rank.__file__, folder, ranks=3)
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


def test_the_users_ddp_shares_gradients_once_an_update_even_if_it_is_compiled(run):
    assert set(map(tuple, run.each("exchanges"))) == {(2, 2)}


@pytest.mark.parametrize(
    ("case", "alone"),
    [
        ("by tokens", lambda: on_each_rank.by_tokens(0, 1, accumulate=1)),
        ("by elements", lambda: on_each_rank.by_elements(0, 1)),
        ("temperature", lambda: on_each_rank.with_temperature(0, 1)),
        ("unfrozen", lambda: on_each_rank.unfrozen(0, 1)),
    ],
)
def test_the_ranks_stay_equal_and_match_one_process(run, case, alone):
    first, *others = run.each(case)
    assert others == [first] * len(others)
    assert first == [pytest.approx(alone(), rel=1e-4, abs=1e-5)] * len(first)


@pytest.mark.parametrize("case", ["grown", "recomputing"])
def test_they_stay_equal_with_a_new_layer_and_with_either_way_to_checkpoint_activations(run, case):
    assert len(set(map(str, run.each(case)))) == 1


def test_buffers_that_the_users_ddp_does_not_share_stay_each_ranks_own(run):
    assert len(set(map(str, run.each("own buffers")))) == len(run.each("own buffers"))


def test_a_batch_with_no_elements_on_one_rank_counts_for_nothing(run):
    assert run.each("masked") == [pytest.approx(on_each_rank.masked(1, 1))] * len(
        run.each("masked")
    )


def test_validation_counts_no_padding_of_a_distributed_sampler(run):
    assert set(map(tuple, run.each("padded"))) == {(0.2, 0.2)}


@pytest.mark.parametrize(
    ("case", "message"),
    [("uneven", "steps_per_epoch"), ("split", "give all ranks the whole dataset")],
)
def test_data_that_would_never_be_seen_is_refused_on_all_ranks(run, case, message):
    assert {message in str(found) for each in run.each(case) for found in each} == {True}


def test_a_pipelines_stages_are_refused_as_parts_and_restored_per_rank(run):
    assert {
        "stage.weight differs between ranks" in found for found in run.each("shared stage")
    } == {True}
    assert run.each("own stage") == list(range(len(run.each("own stage"))))


def test_validation_that_fails_loses_no_step(run):
    assert set(map(tuple, run.each("failing validation"))) == {("KeyError: 'missing'", 5)}


def test_a_save_on_one_rank_is_an_error_on_all(run):
    for messages in run.each("saves alone"):
        assert [message.count("call it on every rank") for message in messages] == [1, 1]


def test_rank_0s_clock_decides_when_all_save_and_a_step_has_one_collective(run):
    assert set(map(tuple, run.each("timed"))) == {(3, 1)}


def test_all_follow_rank_0s_monitored_value(run):
    assert set(run.each("watched")) == {3}


def test_a_stream_that_shuffles_itself_gives_each_sample_once(run):
    for shares in zip(*run.each("shards")):
        assert sorted(row for share in shares for row in share) == list(range(600))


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
    lines = run.done.stderr.split("Traceback")[0].splitlines()
    assert [line for line in lines if "Warning" in line and "TypedStorage" not in line] == []


def test_a_rank_that_fails_ends_the_run(run):
    assert run.done.returncode != 0
    assert "FloatingPointError: The loss is nan at step 3" in run.done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
@pytest.mark.parametrize("own_group", [False, True])
@pytest.mark.slow
def test_no_gloo_thread_is_left_to_abort_the_exit(own_group, forks, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import atexit, contextlib, os, pathlib, time, torch, trainkit_estimator as kit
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
    time.sleep(0.05)  # Else torch 2.0 can hang: see docs/scaling.md.
    torch.distributed.destroy_process_group()
""")
    if own_group:
        printed = forks.run(tmp_path / "script.py", ranks=2)
    else:  # The order of imports matters here, and a fork has made them already.
        printed = run_python(*launcher(2), "script.py", cwd=tmp_path)
    assert printed.count("ended") == 2


def test_a_sharded_network_is_refused_and_nothing_is_written(forks, tmp_path):
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no fully_shard")
    (tmp_path / "script.py").write_text("""
import os, torch, torch.distributed.nn, trainkit_estimator as kit
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
net = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
for call in (
    lambda: kit.PTSPredictor(net, 1, None, None, None, kit.Identity()).save("model.pt"),
    lambda: next(kit.Checkpoint("run.pt", {}, per_rank={"net": net}).steps(1)),
    lambda: kit.Trainer().fit(net, [torch.ones(1, 4)]),
):
    try:
        call()
    except TypeError as error:
        os.write(1, f"{error}\\n".encode())
torch.distributed.barrier()
os._exit(0)
""")
    printed = forks.run(tmp_path / "script.py", ranks=2)
    assert printed.count("is sharded, as by fully_shard") == 6
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


def test_beside_another_backend_one_gloo_group_is_made_with_a_long_timeout(forks, tmp_path):
    (tmp_path / "script.py").write_text("""
import datetime, gc, os, time, torch, torch.distributed.nn, trainkit_estimator as kit
from torch import distributed
def new_group(real=distributed.new_group, **options):
    os.write(1, f"{options['backend']} {options['timeout'].days}\\n".encode())
    return real(**options)
distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=77))
distributed.new_group, distributed.get_backend = new_group, lambda *_: "nccl"
for _ in range(3):
    kit.Trainer(1, progress=None).fit(torch.nn.Linear(1, 1), [torch.ones(1)])
gc.collect()
time.sleep(0.05)  # Else torch 2.0 can hang: see docs/scaling.md.
distributed.destroy_process_group()
os.write(1, f"{len(kit._GLOO_GROUPS)} left\\n".encode())
""")
    printed = forks.run(tmp_path / "script.py", ranks=2)
    assert sorted(re.findall(r"\d left|gloo \d+", printed)) == ["0 left"] * 2 + ["gloo 1"] * 2
