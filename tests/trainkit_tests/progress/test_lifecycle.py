import asyncio
import gc
import io
import re
import shutil
import sys
import threading
import weakref
from pathlib import Path

import pytest
import tqdm

from trainkit_progress import PauseAwareTqdm

from .. import run_python, try_python


def test_del_closes_at_once_without_the_cycle_collector(out):
    gc.disable()
    try:
        if weakref.ref(tqdm.tqdm(file=io.StringIO(), position=9))() is not None:
            pytest.skip("this tqdm's own bars wait for the cycle collector")
        bar = PauseAwareTqdm(range(3), file=out)
        with bar.paused():
            pass
        del bar
        assert out.getvalue().endswith("\n")
        with PauseAwareTqdm(total=1, file=out) as following:
            assert following.pos == 0
    finally:
        gc.enable()


def test_a_dataloader_is_started_once_and_keeps_its_order(tmp_path):
    pytest.importorskip("torch")
    script = tmp_path / "script.py"
    script.write_text("""
import multiprocessing, torch
from trainkit_progress import PauseAwareTqdm

class Loader(torch.utils.data.DataLoader):
    starts = 0
    def __iter__(self):
        self.starts += 1
        return super().__iter__()

def run(wrap):
    torch.manual_seed(0)
    loader = Loader(range(20), shuffle=True, num_workers=2)
    seen = [(batch.item(), len(multiprocessing.active_children())) for batch in wrap(loader)]
    return loader.starts, max(workers for _, workers in seen), [item for item, _ in seen]

if __name__ == "__main__":
    print(run(PauseAwareTqdm))
    print(run(lambda loader: loader))
""")
    ours, bare = run_python(script).splitlines()
    assert ours == bare
    assert ours.startswith("(1, 2, [")


async def numbers():
    for number in range(3):
        yield number


@pytest.mark.parametrize("source", [numbers, lambda: range(3), lambda: iter(range(3))])
def test_async_for_pauses_too(make_bar, clock, out, source):
    async def consume():
        bar, seen = make_bar(source()), []
        async for item in bar:
            seen.append(item)
            clock.wait(1)
            clock.pause(bar, 60)
        return seen

    assert asyncio.run(consume()) == [0, 1, 2]
    assert "[00:03" in out.frames[-1]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"log_interval": -1}, ValueError, "log_interval.*-1"),
        ({"log_interval": float("nan")}, ValueError, "log_interval.*nan"),
        ({"log_interval": "60"}, TypeError, "log_interval.*'60'"),
        ({"sync": True}, TypeError, "sync.*True"),
        ({"totl": 3}, KeyError, "totl"),
        ({"bar_format": "{pased}"}, KeyError, "pased"),
        ({"position": "top"}, TypeError, "str"),
    ],
)
def test_a_bad_argument_gives_one_error(monkeypatch, out, arguments, error, words):
    from_del = []
    monkeypatch.setattr(sys, "unraisablehook", from_del.append)
    with pytest.raises(error, match=words) as caught:
        PauseAwareTqdm(range(3), file=out, **arguments)
    with PauseAwareTqdm(total=1, file=out) as following:
        assert following.pos == 0
    del caught
    gc.collect()
    assert from_del == []


def test_a_bad_format_does_not_block_other_threads():
    script = """
import threading
from trainkit_progress import PauseAwareTqdm
try:
    PauseAwareTqdm(total=1, bar_format="{pased}")
except KeyError:
    thread = threading.Thread(target=PauseAwareTqdm.write, args=["free"], daemon=True)
    thread.start()
    thread.join(10)
"""
    assert run_python("-c", script) == "free\n"


def test_a_disabled_bar_accepts_every_call(make_bar, clock, out):
    bar = make_bar(range(3), disable=True, log_interval=0, sync=pytest.fail)
    with bar.paused():
        clock.wait(5)
        for name in "update refresh display clear reset unpause set_postfix close".split():  # noqa: SIM905
            getattr(bar, name)()
    assert bar.paused()(list)(bar) == [0, 1, 2]
    assert bar.paused_seconds == bar.format_dict["wall_elapsed_s"] == 0
    assert out.getvalue() == ""


@pytest.mark.parametrize("name", ["_time", "start_t", "last_print_t", "last_print_n"])
def test_a_tqdm_without_what_we_rely_on_is_refused(tmp_path, name):
    package = shutil.copytree(Path(tqdm.__file__).parent, tmp_path / "tqdm")
    for source in package.glob("*.py"):
        text = source.read_text("utf-8")
        source.write_text(re.sub(rf"\b{name}\b", "renamed", text), "utf-8")
    script = "import trainkit_progress; trainkit_progress.PauseAwareTqdm(range(3))"
    last_line = try_python("-c", script, cwd=tmp_path).stderr.splitlines()[-1]
    assert last_line.startswith(f"RuntimeError: This tqdm has no {name},")


@pytest.mark.parametrize(
    ("options", "draws"), [({}, False), ({"nolock": True}, True), ({"lock_args": (False,)}, False)]
)
def test_refresh_treats_the_lock_as_tqdm_does(make_bar, out, monkeypatch, options, draws):
    bar, lock = make_bar(total=1), threading.Lock()
    monkeypatch.setattr(PauseAwareTqdm, "_lock", lock)
    before, thread = len(out.frames), threading.Thread(target=bar.refresh, kwargs=options)
    with lock:
        thread.start()
        thread.join(10 if options else 0.2)
        assert (thread.is_alive(), len(out.frames) > before) == (not options, draws)
    thread.join()
    monkeypatch.undo()
