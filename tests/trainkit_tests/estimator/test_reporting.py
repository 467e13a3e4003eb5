"""What the trainer tells the bar and the logger, and when it waits for the device."""

import gc

import pytest
import torch

from trainkit_estimator import Trainer

from ..terminal import screens
from .models import Bar, Hooks, Logger, Stream, batches, interrupt_at, new_net, quiet


def test_validation_and_nothing_else_of_the_network_runs_in_the_pause():
    net, bar = new_net(), Bar()
    net.register_forward_hook(lambda module, *_: bar.events.append(module.training))
    quiet(progress=bar)(net, None, batches([4, 4]), batches([4]))
    assert bar.events == [True, True, "pause", False, "resume"] * 2 + ["close"]
    assert bar.n == bar.total == 4


def test_batches_with_no_length_get_a_bar_with_no_total():
    bar = Bar()
    quiet(progress=bar)(new_net(), None, Stream(batches()))
    assert (bar.total, bar.n) == (None, 10)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_exception_in_epoch_2_reaches_the_caller_and_closes_the_bar(error):
    def fail(state):
        if state.epoch == 2:
            raise error

    bar = Bar()
    trainer = quiet(progress=bar, callbacks=[Hooks(fail)])
    with pytest.raises(error):
        trainer(new_net(), None, batches())
    assert bar.events[-1] == "close"
    assert len(trainer.history) == 1


def test_the_default_bar_is_tqdms_and_none_is_silent(capsys):
    quiet()(new_net(), None, batches())
    assert capsys.readouterr() == ("", "")
    Trainer(epochs=2)(new_net(), None, batches())
    assert "10/10" in capsys.readouterr().err


@pytest.mark.parametrize(("seconds", "lines"), [(30, 2), (0, 12)])
def test_into_a_file_the_default_bar_writes_plain_lines(seconds, lines, capsys, monkeypatch):
    monkeypatch.setattr("trainkit_estimator._LOG_SECONDS", seconds)
    Trainer(epochs=2).fit(new_net(), batches())
    written = capsys.readouterr().err.split("\n")
    assert all(line.isprintable() and "/10" in line for line in written[:-1])
    assert (len(written) > lines, len(written) <= 2 * lines, written[-1]) == (True, True, "")
    assert "epoch=2, loss=" in written[-2]


def test_a_terminal_ends_with_one_line_that_has_both_losses():
    script = """
import torch
from trainkit_estimator import Trainer
class Net(torch.nn.Linear):
    def forward(self, x):
        wait(1)
        return self.weight.sum() * 0 + x
Trainer(epochs=3)(Net(1, 1), None, [torch.tensor([0.5])] * 4, [torch.tensor([0.25])])
"""
    ((line,),) = screens(script, columns=100)
    assert "12/12" in line
    assert line.endswith("epoch=3, loss=0.5, val=0.25]")


def test_the_logger_gets_each_loss_with_its_rows():
    logger = Logger()
    trainer = quiet(epochs=1, logger=logger)
    trainer(new_net(), None, batches([3, 1]), batches([2, 5]))
    (epoch,), (first, second, validation) = trainer.history, logger
    assert (first[0], second[0]) == (3, 1)
    mean = (3 * first[1]["train_loss"] + second[1]["train_loss"]) / 4
    assert mean == pytest.approx(epoch["train_loss"])
    assert validation == (7, {"validation_loss": epoch["validation_loss"]})


def remote_net(reads):
    """Return a network whose loss acts as if on an accelerator, and notes each read of it."""

    class Remote(torch.Tensor):
        is_cpu = False

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "cpu", "numpy", "__float__", "__bool__"):
                reads.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    net = new_net()
    net.register_forward_hook(lambda module, inputs, loss: loss.as_subclass(Remote))
    return net


@pytest.mark.parametrize(("every", "draws"), [(10**9, 0), (40, 2)])
def test_an_accelerators_loss_is_read_only_to_draw_and_to_end_a_pass(every, draws):
    # With no drawing, more than 1,024 losses would wait, so they are read once on the way.
    reads, train, validation = [], batches([2] * (110 if draws else 1100)), batches()
    remote = quiet(epochs=1, progress=Bar(every), logger=Logger())
    remote(remote_net(reads), None, train, validation)
    assert len(reads) == (draws or 1) + 2
    local = quiet(epochs=1)
    local(new_net(), None, train, validation)
    assert remote.history == local.history


def test_a_weight_is_read_in_its_step_and_metrics_only_with_the_loss():
    def compute_loss(net, batch):
        loss = net(**batch)
        return {"loss": loss.mean(), "weight": (loss > 0.1).sum(), "worst": loss.max(), "one": 1}

    metrics = pytest.importorskip("trainkit_metrics")
    reads, histories = [], []
    for net in remote_net(reads), new_net():
        options = {"accumulate_batches": 2, "clip_gradient": 1, "callbacks": [Hooks()]}
        trainer = quiet(
            epochs=1, compute_loss=compute_loss, logger=metrics.MetricLogger(), **options
        )
        trainer.fit(net, batches(), batches())
        histories.append(trainer.history[0])
        assert reads == (["item"] * 5 + ["tolist"]) * 2
    assert histories[0] == pytest.approx(histories[1])


def test_a_loss_that_was_kept_survives_the_reuse_of_the_networks_output():
    net, outputs, seen = remote_net([]), [], []
    net.register_forward_hook(lambda *hooked: outputs.append(hooked[2].mean()) or outputs[-1])
    quiet(callbacks=[Hooks(seen.append)]).fit(net, batches())
    for output in outputs:
        output.detach().zero_()
    assert all(state.loss > 0 for state in seen)


def test_a_nan_that_is_read_late_still_names_its_step():
    data = batches()
    data[1]["y"][0] = torch.nan
    with pytest.raises(FloatingPointError, match="at step 2"):
        quiet()(remote_net([]), None, data)


def test_a_bar_that_draws_gets_the_epochs_mean_loss_so_far():
    bar, shown = Bar(every=2), []
    bar.set_postfix = lambda refresh, **fields: shown.append(fields)
    data = [torch.tensor([[loss]]) for loss in (1.0, 3.0, 8.0)]
    net = torch.nn.Linear(1, 1)
    net.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    quiet(learning_rate=0, progress=bar)(net, None, data, data[:1])
    assert shown[:3] == [
        {"epoch": "1", "loss": 2},
        {"epoch": "1", "loss": 4, "val": 1},
        {"epoch": "2", "loss": 1, "val": 1},
    ]


def test_unread_losses_are_packed_into_few_tensors():
    def count(state):
        if state.step == 1030:
            gc.collect()
            held.append(sum(type(item) is type(state.loss) for item in gc.get_objects()))

    held = []
    quiet(epochs=1, callbacks=[Hooks(count)])(remote_net([]), None, batches([1]) * 1030)
    assert held[0] < 100


@pytest.mark.parametrize("chore", [{}, {"callbacks": [Hooks()]}, {"checkpoint_path": "run.pt"}])
def test_the_bar_pauses_only_if_there_is_something_to_do(chore, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quiet(progress=(bar := Bar()), **chore)(new_net(), None, batches())
    assert bar.events.count("pause") == 2 * len(chore)


def test_a_callback_sees_the_latest_steps_loss():
    seen, logger = [], Logger()
    quiet(callbacks=[Hooks(seen.append)], logger=logger)(new_net(), None, batches())
    assert [state.loss.item() for state in seen] == [values["train_loss"] for _, values in logger]


def test_an_unread_loss_survives_the_reuse_of_its_tensor():
    outputs = []
    trainers = [quiet(callbacks=[Hooks(lambda state: outputs[-1].zero_() is None)]), quiet()]
    for trainer in trainers:
        net = remote_net([])
        net.register_forward_hook(lambda module, inputs, loss: outputs.append(loss.detach()))
        trainer(net, None, batches())
    assert trainers[0].history == trainers[1].history


def test_unread_losses_are_in_the_checkpoint(tmp_path):
    options = {"checkpoint_path": tmp_path / "run.pt", "checkpoint_every": 3}
    with pytest.raises(KeyboardInterrupt):
        quiet(callbacks=[interrupt_at(4)], **options)(remote_net([]), None, batches())
    trainers = [quiet(**options), quiet()]
    for trainer in trainers:
        trainer(remote_net([]), None, batches())
    assert trainers[0].history == trainers[1].history
