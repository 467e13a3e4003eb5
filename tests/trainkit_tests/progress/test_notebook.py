"""The bar in a real IPython kernel, as seen in the messages that a front end gets."""

import pytest

from .. import child_environment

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


@pytest.fixture
def run_cell(tmp_path):
    pytest.importorskip("ipywidgets")
    manager = pytest.importorskip("jupyter_client.manager")
    environment = {**child_environment(), "IPYTHONDIR": str(tmp_path)}
    kernel, client = manager.start_new_kernel(env=environment)

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=60)
        return reply["content"]["status"], messages

    yield run
    client.stop_channels()
    kernel.shutdown_kernel(now=True)


def widget_changes(messages, key):
    states = [m["content"]["data"]["state"] for m in messages if m["msg_type"] == "comm_msg"]
    return [str(state[key]).replace("\u2007", " ") for state in states if key in state]


def printed(messages):
    return "".join(m["content"]["text"] for m in messages if m["msg_type"] == "stream")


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
    status, messages = run_cell("import sys; sys.modules['ipywidgets'] = None" + CELL)
    assert status == "ok"
    assert "\rtrain (paused):  50%" in printed(messages)
