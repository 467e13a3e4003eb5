"""The bar in a real IPython kernel, as seen in the messages that a front end gets."""

import pytest

from ..notebook import printed, widget_changes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:jupyter_client")

CELL = """
import tqdm.std
now = 1000.0
tqdm.std.time = lambda: now
from trainkit_progress import PauseAwareTqdm
with PauseAwareTqdm(range(10), desc="train", log_interval=2) as bar:
    for step in bar:
        now += 1
        if step == 5:
            with bar.paused():
                now += 60
"""


def test_the_widget_shows_the_pause_and_leaves_it_out(run_cell):
    status, messages = run_cell(CELL)
    assert (status, printed(messages)) == ("ok", "")
    shown = [m["content"]["data"] for m in messages if m["msg_type"] == "display_data"]
    assert ["application/vnd.jupyter.widget-view+json" in data for data in shown] == [True]
    texts = widget_changes(messages, "value")
    assert texts[texts.index("train (paused):  50%") + 2] == "train:  50%"
    assert texts[-1] == " 10/10 [00:10&lt;00:00,  1.00it/s]"
    assert widget_changes(messages, "bar_style") == ["success"]

    status, messages = run_cell(CELL + "                raise KeyError")
    assert (status, widget_changes(messages, "bar_style")) == ("error", ["danger"])


def test_a_kernel_without_widgets_gets_the_live_text_bar(run_cell):
    run_cell("import sys; sys.modules['ipywidgets'] = None")
    if run_cell("import tqdm.auto; tqdm.auto.tqdm().close()")[0] != "ok":
        pytest.skip("this tqdm's own bar needs widgets in a kernel")
    status, messages = run_cell(CELL)
    assert status == "ok"
    assert "\rtrain (paused):  50%" in printed(messages)
