"""SIGTERM ends the process as `sys.exit` would, and nothing of ours outlives the loop."""

import os
import signal

import pytest

from trainkit_estimator import Checkpoint

from .restarts import TERMINATED, Script, saved_step

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")


def test_the_script_cleans_up_and_its_files_are_flushed(forks, path):
    source = """
        atexit.register(print, "atexit")
        try:
            with open("log.txt", "w") as log:
                for step in Checkpoint("run.pt", {}).steps(9):
                    log.write(str(step))
                    if step == 3:
                        terminate()
        finally:
            print("finally")
    """
    done = Script(forks, path, source).start()
    assert path.with_name("log.txt").read_text() == "123"
    assert (done.stdout.split(), done.returncode) == (["finally", "atexit"], TERMINATED)
    assert saved_step(path) == 3


def test_the_sigterm_that_torchrun_sends_when_a_rank_has_ended_cuts_no_cleanup(forks, path):
    source = """
        try:
            for step in Checkpoint("run.pt", {}).steps(9):
                terminate()
        finally:
            terminate()
            print("finally")
    """
    done = Script(forks, path, source).start()
    assert (done.stdout, done.returncode) == ("finally\n", TERMINATED)


def test_it_hides_no_error_of_the_loop(forks, path):
    source = """
        for step in Checkpoint("run.pt", {}).steps(5):
            terminate()
            raise ZeroDivisionError("a bug")
    """
    done = Script(forks, path, source).start()
    assert "ZeroDivisionError: a bug" in done.stderr
    assert (done.returncode, path.exists()) == (1, False)


def test_a_second_one_that_is_handled_late_does_not_prevent_the_save(forks, path):
    source = """
        for step in Checkpoint("run.pt", {}).steps(5):
            terminate()
            time.sleep(1.2)  # Python handles a signal only after a long call into C.
            terminate()
    """
    done = Script(forks, path, source).start()
    assert (saved_step(path), done.returncode) == (1, TERMINATED)


def test_no_handler_outlives_the_loop_after_it_has_come(path):
    handlers = {signal.SIGTERM: lambda *_: None, signal.SIGCHLD: lambda *_: None}
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        for _ in Checkpoint(path, {}).steps(2):
            signal.raise_signal(signal.SIGTERM)
    finally:
        left = {number: signal.signal(number, handler) for number, handler in earlier.items()}
    assert left == handlers


def test_a_fork_after_the_loop_does_not_pause(forks, path):
    source = """
        pauses, sleep = [], time.sleep
        time.sleep = lambda seconds: (pauses.append(seconds), sleep(seconds))
        list(Checkpoint("run.pt", {}).steps(2))
        pauses.clear()
        if os.fork() == 0:
            os._exit(0)
        os.wait()
        report(pauses)
    """
    assert Script(forks, path, source).reports(ranks=2) == [[], []]
