"""Real processes and real signals."""

import functools
import gc
import io
import json
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

from trainkit_estimator import Checkpoint

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")
SCRIPT = Path(__file__).with_name("signalled.py")
TERMINATED = 128 + signal.SIGTERM
ALL_STEPS = list(range(1, 16))


@pytest.fixture(scope="module")
def launch(forks, tmp_path_factory):
    """A function that runs each case in turn in a new folder, and returns that and the statuses."""

    @functools.cache  # Several tests compare with the same run.
    def run_each(*cases):
        folder = tmp_path_factory.mktemp("signalled")
        runs = [forks.attempt(SCRIPT, folder, case) for case in cases]
        print(*(run.stderr for run in runs))  # For the report of a failure.
        return folder, [run.returncode for run in runs]

    return lambda *cases: run_each(*map(json.dumps, cases))


@pytest.fixture
def attempt(forks, path):
    """A function that runs a program's text in the folder of `path`."""

    def run(source):
        (script := path.with_name("script.py")).write_text(source)
        return forks.attempt(script)

    return run


@pytest.fixture(autouse=True)
def default_handler():
    """An earlier test's traceback may have kept its loop open, with its handler."""
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        gc.collect()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def events(folder, rank=0):
    return (folder / f"events {rank}").read_text().splitlines()


def steps(folder, rank=0):
    return [int(event) for event in events(folder, rank) if event.isdigit()]


@pytest.mark.parametrize(
    ("stop", "options"),
    [
        ({"when": 7}, {}),
        ({"when": 5}, {}),
        ({"when": 6}, {"accumulate_batches": 2}),
        ({"when": 7}, {"checkpoint_in_background": True, "checkpoint_every": 1}),
        ({"when": 7}, {"steps_per_epoch": 5}),
        ({"when": "validation"}, {}),
        ({"when": "epoch"}, {}),
        ({"when": 7}, {"workers": 2}),
        ({"when": 7, "whom": "group"}, {"workers": 2}),
        ({"when": "fetch"}, {"workers": 2}),
        ({"when": 7, "whom": "group"}, {"workers": 2, "wrapped": True}),
        ({"when": "validation", "whom": "group"}, {"workers": 2}),
        ({"when": "epoch", "whom": "group"}, {"workers": 2, "persistent": True}),
        ({"when": 4}, {"workers": 1, "persistent": True, "steps_per_epoch": 3, "epochs": 5}),
    ],
    ids=str,
)
def test_sigterm_ends_the_process_and_no_step_is_lost_or_done_twice(launch, stop, options):
    alone, _ = launch(options)
    folder, statuses = launch({**stop, **options}, options)
    assert statuses == [TERMINATED, 0]
    assert steps(folder) == ALL_STEPS
    assert (folder / "result 0").read_text() == (alone / "result 0").read_text()


def test_it_finishes_the_update_and_does_no_more(launch):
    folder, _ = launch({"when": 6, "accumulate_batches": 2})
    assert events(folder)[-1] == "7"
    assert torch.load(folder / "run.pt", weights_only=True)["step"] == 7


def test_it_does_not_wait_for_validation_to_end(launch):
    folder, _ = launch({"when": "validation"})
    assert events(folder)[-3:] == ["9", "10", "validation 0"]


def test_a_save_that_fails_ends_the_process_with_its_error(launch):
    folder, statuses = launch({"when": 2, "full_disk": True})
    assert (statuses, steps(folder)) == ([1], [1, 2])
    assert not (folder / "run.pt").exists()


def test_when_one_rank_gets_it_all_save_together(forks, tmp_path):
    forks.run(SCRIPT, tmp_path / "alone", "{}", ranks=2)
    done = forks.attempt(SCRIPT, tmp_path / "stopped", '{"when": 7}', ranks=2)
    assert "SIGTERM: saved" in done.stderr
    assert done.returncode == TERMINATED
    assert steps(tmp_path / "stopped") == ALL_STEPS[:8]  # The other rank hears of it a step later.
    forks.run(SCRIPT, tmp_path / "stopped", "{}", ranks=2)
    for rank in 0, 1:
        assert steps(tmp_path / "stopped", rank) == ALL_STEPS
        results = {
            (tmp_path / name / f"result {rank}").read_text() for name in ("alone", "stopped")
        }
        assert len(results) == 1


def handlers_in_loop(path):
    checkpoint = Checkpoint(path, {})
    return [signal.getsignal(signal.SIGTERM) for _ in checkpoint.epochs(1)]


def test_our_handler_is_there_only_in_a_loop_that_has_a_file(path):
    assert handlers_in_loop(None) == [signal.SIG_DFL]
    assert callable(*handlers_in_loop(path))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    for _ in Checkpoint(path, {}).epochs(3):
        break
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_launchers_handler_is_called_after_the_save(path):
    def handler(number, frame):
        calls.append((number, torch.load(path, weights_only=True)["step"]))

    calls, steps = [], []
    try:
        signal.signal(signal.SIGTERM, handler)
        for step in Checkpoint(path, {}).steps(5):
            steps.append(step)
            if step in (2, 4):
                signal.raise_signal(signal.SIGTERM)
    finally:
        assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is handler
    assert (calls, steps) == ([(signal.SIGTERM, 2), (signal.SIGTERM, 4)], [1, 2, 3, 4, 5])


@pytest.mark.parametrize(("when", "step"), [(1, 1), ("after", 3)])
def test_a_loop_that_is_closed_inside_a_later_one_does_not_swallow_it(when, step, attempt, path):
    done = attempt(f"""
import signal, trainkit_estimator as kit
next(first := kit.Checkpoint("first.pt", {{}}).steps(3))
next(second := kit.Checkpoint("second.pt", {{}}).steps(3))
for step in kit.Checkpoint("run.pt", {{}}).steps(3):
    first.close()
    second.close()
    if step == {when!r}:
        signal.raise_signal(signal.SIGTERM)
signal.raise_signal(signal.SIGTERM)
""")
    assert done.returncode == TERMINATED
    assert torch.load(path, weights_only=True)["step"] == step


def test_steps_inside_epochs_save_and_end(attempt, path):
    done = attempt("""
import signal, trainkit_estimator as kit
run, loader = kit.Checkpoint("run.pt", {}), range(5)
for epoch in run.epochs(3):
    for _ in run.steps(2 * epoch, loader):
        if run.step == 3:
            signal.raise_signal(signal.SIGTERM)
""")
    assert done.returncode == TERMINATED
    assert torch.load(path, weights_only=True)["step"] == 3


@pytest.mark.parametrize("between", ["", "list(run.steps(4))"])
def test_our_handler_that_is_put_back_after_its_loop_does_not_swallow_it(between, attempt):
    done = attempt(f"""
import signal, trainkit_estimator as kit
run = kit.Checkpoint("run.pt", {{}})
for _ in run.steps(1):
    ours = signal.signal(signal.SIGTERM, print)
signal.signal(signal.SIGTERM, ours)
{between}
signal.raise_signal(signal.SIGTERM)
""")
    assert done.returncode == TERMINATED


def test_a_handler_that_is_set_in_the_loop_stays(path):
    try:
        for _ in Checkpoint(path, {}).epochs(2):
            signal.signal(signal.SIGTERM, print)
    finally:
        assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is print


@pytest.mark.parametrize("has_handler", [False, True])
def test_workers_that_it_ends_inside_an_accumulation_are_replaced(has_handler, attempt, path):
    done = attempt(f"""
import multiprocessing, os, signal, time, torch, trainkit_estimator as kit
if {has_handler}:
    signal.signal(signal.SIGTERM, lambda *_: print("handled"))
optimizer = torch.optim.SGD([weight := torch.zeros(1, requires_grad=True)], 1)
loader = torch.utils.data.DataLoader(range(1, 99), num_workers=1, multiprocessing_context="fork")
for step in kit.Checkpoint("run.pt", {{"optimizer": optimizer}}).steps(12, loader):
    (weight * step).backward()
    if step == 5:
        workers = multiprocessing.active_children()
        os.killpg(0, signal.SIGTERM)
        while any(worker.exitcode is None for worker in workers):
            time.sleep(0.01)
    if step % 4 == 0:
        optimizer.step()
        optimizer.zero_grad()
""")
    saved = torch.load(path, weights_only=True)
    step = 12 if has_handler else 8
    assert (done.returncode, done.stdout) == ((0, "handled\n") if has_handler else (TERMINATED, ""))
    weight = saved["notes"]["optimizer"]["loose"]["parameter 0"]
    assert (saved["step"], weight.item()) == (step, -sum(range(step + 1)))


def test_a_loop_runs_outside_the_main_thread(path):
    found = []
    thread = threading.Thread(target=lambda: found.extend(handlers_in_loop(path)))
    thread.start()
    thread.join()
    assert found == [signal.SIG_DFL]


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_process_forked_in_the_loop_can_still_be_terminated(path):
    context = multiprocessing.get_context("fork")
    started = context.Event()

    def idle():
        started.set()
        for _ in range(600):
            time.sleep(0.1)

    for _ in Checkpoint(path, {}).epochs(1):
        child = context.Process(target=idle)
        child.start()
        started.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


def test_one_that_comes_twice_at_once_as_under_slurm_and_torchrun_still_saves(attempt, path):
    done = attempt("""
import signal, trainkit_estimator as kit
for step in kit.Checkpoint("run.pt", {}).steps(9):
    for _ in range(3 * (step == 2)):
        signal.raise_signal(signal.SIGTERM)
""")
    assert done.returncode == TERMINATED
    assert torch.load(path, weights_only=True)["step"] == 2


def test_the_handler_goes_with_the_loop_though_a_bar_keeps_the_epochs(path):
    bar = tqdm(Checkpoint(path, {}).epochs(3), file=io.StringIO())
    for _ in bar:
        assert callable(signal.getsignal(signal.SIGTERM))
        break
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_the_handler_goes_when_a_loop_is_closed(path):
    epochs = Checkpoint(path, {}).epochs(3)
    assert [next(epochs), next(epochs)] == [1, 2]
    assert callable(signal.getsignal(signal.SIGTERM))
    epochs.close()
    assert (signal.getsignal(signal.SIGTERM), list(epochs)) == (signal.SIG_DFL, [])


def test_the_last_background_write_ends_before_the_process_does(forks, path):
    script = path.with_name("script.py")
    script.write_text(f"""
import time, torch, trainkit_estimator as kit
def late_save(*arguments, save=torch.save):
    time.sleep(0.5)
    save(*arguments)
torch.save = late_save
kit.Checkpoint({str(path)!r}, {{"net": torch.nn.Linear(1, 1)}}, background=True).save()
""")
    forks.run(script)
    assert "net" in torch.load(path, weights_only=True)["shared"]


LEFT = """
import atexit, signal, time, trainkit_estimator as kit
run = kit.Checkpoint("run.pt", {})
atexit.register(print, "atexit")
def leave():
    for step in run.steps(9):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
            %s
"""


def test_after_a_break_the_process_ends_and_cleans_up(attempt, path):
    ending = 'try:\n    leave()\n    time.sleep(20)\nfinally:\n    print("finally")'
    done = attempt(LEFT % "break" + ending)
    assert (done.returncode, done.stdout, done.stderr) == (TERMINATED, "finally\natexit\n", "")


@pytest.mark.parametrize("then", ["run.save()", "run.save(); list(run.steps(9))"])
def test_a_save_after_a_break_is_made_and_ends_the_process(then, attempt, path):
    slow = "import torch\nsave = torch.save\ntorch.save = lambda *a: (time.sleep(0.7), save(*a))\n"
    done = attempt(LEFT % "break" + f"leave()\n{slow}{then}\nprint('ran on')")
    assert (done.returncode, done.stdout) == (TERMINATED, "atexit\n")
    assert torch.load(path, weights_only=True)["step"] == 2


def test_an_error_is_not_hidden_by_a_long_cleanup(attempt):
    ending = 'try:\n    leave()\nfinally:\n    time.sleep(1.2)\n    print("finally")'
    done = attempt(LEFT % "1 / 0" + ending)
    assert (done.returncode, done.stdout) == (1, "finally\natexit\n")
    assert "ZeroDivisionError" in done.stderr


def test_a_script_that_catches_the_exit_can_still_be_terminated(attempt):
    ending = "try:\n    leave()\nexcept SystemExit:\n    pass\nsignal.raise_signal(signal.SIGTERM)"
    done = attempt(LEFT % "pass" + ending + "\nprint('ran on')")
    assert (done.returncode, done.stdout) == (TERMINATED, "atexit\n")


def test_a_launchers_handler_is_called_after_a_break_too(attempt):
    ending = "signal.signal(signal.SIGTERM, lambda *_: exit(7))\nleave()\ntime.sleep(20)"
    assert attempt(LEFT % "break" + ending).returncode == 7


def test_a_loop_inside_an_except_ends_after_a_break_too(attempt):
    ending = "try:\n    1 / 0\nexcept ZeroDivisionError:\n    leave()\n    time.sleep(20)"
    assert attempt(LEFT % "break" + ending).returncode == TERMINATED


def test_a_thread_that_outlives_the_exit_does_not_swallow_the_next_signal(attempt):
    ending = """
import os, threading
def linger():
    threading.main_thread().join()
    time.sleep(0.5)  # Until Python waits for this thread.
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(20)
    print("ran on")
kit._EXIT_SECONDS = 0
threading.Thread(target=linger).start()
leave()"""
    done = attempt(LEFT % "pass" + ending)
    assert (done.returncode, "ran on" in done.stdout) == (TERMINATED, False)


def test_a_loop_that_is_still_open_as_python_exits_does_not_hang(attempt):
    ending = "next(left := run.steps(9))\nsignal.raise_signal(signal.SIGTERM)"
    assert attempt(LEFT % "pass" + ending).stdout == "atexit\n"


def test_a_validation_that_swallows_the_exit_is_not_saved(attempt, path):
    done = attempt("""
import contextlib, signal, trainkit_estimator as kit
run = kit.Checkpoint("run.pt", {"scores": (scores := [])})
for _ in run.epochs(2):
    list(run.batches([1]))
    with contextlib.suppress(BaseException), run.validation([1]):
        signal.raise_signal(signal.SIGTERM)
    scores.append("cut short")
""")
    saved = torch.load(path, weights_only=True)
    assert done.stderr == "SIGTERM: saved run.pt at epoch 1, step 1\n"
    assert (done.returncode, saved["step"], saved["shared"]) == (TERMINATED, 1, {"scores": []})
