"""`compute_loss`, what a batch weighs, the metrics, and `evaluate`."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

from trainkit_estimator import TrainState

from .models import (
    DEVICE,
    Hooks,
    Logger,
    RegressionEstimator,
    batches,
    interrupt_at,
    language_model,
    new_net,
    plain_sgd,
    quiet,
    same_weights,
    table,
    texts,
    token_loss,
)


def squared_error(net, batch):
    return (net(batch["x"]) - batch["y"]) ** 2


def by_tokens(**settings):
    return quiet(**{"compute_loss": token_loss, "optimizer": plain_sgd, **settings})


@pytest.mark.parametrize(
    "settings", [{}, {"accumulate_batches": 3}, {"autocast_dtype": torch.bfloat16}], ids="+".join
)
def test_compute_loss_trains_to_the_bits_of_the_default_rule(settings):
    ours, theirs, data = new_net(dropout=0.3), new_net(dropout=0.3), batches([4, 7, 1, 2])
    quiet(compute_loss=squared_error, **settings).fit(ours, data)
    quiet(**settings)(theirs, ["x", "y"], data)
    assert same_weights(ours, theirs)


def test_an_estimator_takes_it_and_it_gets_every_field():
    def compute_loss(net, batch):
        return {"loss": squared_error(net, batch), "id": batch["id"]}

    trainer = quiet(compute_loss=compute_loss)
    RegressionEstimator(trainer).train([{**entry, "id": 7} for entry in table()])
    assert trainer.history[-1]["train_id"] == 7


@pytest.mark.parametrize("split", [[[1, 2], [9, 7]], [[0], [1], [2, 9, 7]], [[9, 7, 2, 1], [0]]])
@pytest.mark.parametrize("form", [lambda count: count, int, lambda count: count[None] / 100])
def test_accumulated_texts_equal_one_batch_of_them(split, form):
    def compute_loss(net, batch):
        result = token_loss(net, batch)
        return {**result, "weight": form(result["weight"])}

    ours, theirs = language_model(), language_model()
    parts = by_tokens(compute_loss=compute_loss, accumulate_batches=3, clip_gradient=0.3)
    whole = by_tokens(clip_gradient=0.3)
    parts.fit(ours, list(map(texts, split)), list(map(texts, split)))
    whole.fit(theirs, [texts([1, 2, 9, 7])], [texts([1, 2, 9, 7])])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert parts.history == [pytest.approx(epoch, rel=1e-5) for epoch in whole.history]


def test_an_update_of_no_weight_has_no_gradient():
    net = language_model()
    trainer = by_tokens(epochs=1, accumulate_batches=2)
    with pytest.raises(ValueError, match="not all may weigh 0"):
        trainer.fit(net, [texts([0])] * 3)
    assert same_weights(net, language_model())


@pytest.mark.parametrize("form", [lambda count: count, int])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_mean_over_no_elements_counts_for_nothing(form, accumulate):
    def compute_loss(net, batch):
        count = batch["mask"].sum()
        loss = (squared_error(net, batch) * batch["mask"]).sum() / count
        return {"loss": loss, "weight": form(count)}

    empty, full = ({**batches()[0], "mask": torch.full((4, 1), on)} for on in (0.0, 1.0))
    ours, theirs = new_net(), new_net()
    trainer = by_tokens(compute_loss=compute_loss, accumulate_batches=accumulate, clip_gradient=1)
    trainer.fit(ours, [empty, full, full, empty])
    by_tokens(compute_loss=compute_loss, clip_gradient=1).fit(theirs, [full, full])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_loss_may_come_first_in_a_tuple():
    ours, theirs = new_net(), new_net()
    quiet(compute_loss=lambda net, batch: (net(**batch).mean(), "more")).fit(ours, batches())
    quiet().fit(theirs, batches())
    assert same_weights(ours, theirs)


def test_an_attribute_of_a_callback_is_no_hook():
    hooks = Hooks(lambda state: state.step == 2)
    hooks.on_gpu = False
    (trainer := quiet(callbacks=[hooks])).fit(net := new_net(), batches())
    assert (len(trainer.history), next(net.parameters()).device.type) == (1, DEVICE.type)


class Unreduced(nn.Sequential):
    def forward(self, tokens):
        logits = super().forward(tokens[tokens >= 0])
        return nn.functional.cross_entropy(logits, tokens[tokens >= 0], reduction="none")


@pytest.mark.parametrize("split", [[[1], [9]], [[9], [1]], [[2, 0], [4, 5]]])
def test_an_unreduced_loss_weighs_by_its_elements(split):
    ours, theirs, logger = Unreduced(*language_model()), language_model(), Logger()
    parts = quiet(epochs=1, optimizer=plain_sgd, accumulate_batches=2, logger=logger)
    whole = by_tokens(epochs=1)
    parts(ours, None, list(map(texts, split)))
    whole.fit(theirs, [texts([*split[0], *split[1]])])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    logged = sum(n * float(each["train_loss"]) for n, each in logger) / sum(n for n, _ in logger)
    expected = pytest.approx(whole.history[0]["train_loss"])
    assert (parts.history[0]["train_loss"], logged) == (expected, expected)


def test_one_number_of_the_shape_1_counts_rows():
    trainer = quiet(epochs=1, logger=(logger := Logger()))
    (net := new_net()).register_forward_hook(lambda module, inputs, loss: loss[None])
    trainer.fit(net, batches([3, 1, 7]), batches([2]))
    assert [repr(n) for n, _ in logger] == ["3", "1", "7", "2"]


@pytest.mark.parametrize(
    ("batch", "rows"),
    [(["a", "b", "c"], 3), ([torch.ones(4), torch.ones(4)], 4), ({"x": np.ones(5)}, 5), (7, 1)],
)
def test_by_default_a_batch_weighs_its_rows(batch, rows):
    trainer = quiet(epochs=1, compute_loss=lambda net, _: net.weight.sum(), logger=Logger())
    trainer.fit(nn.Linear(1, 1), [batch])
    assert trainer.logger[0][0] == rows


def test_other_keys_reach_the_history_and_the_logger():
    def compute_loss(net, batch):
        rows = len(batch["x"])
        values = {"loss": squared_error(net, batch), "rows": rows, "is_odd": np.bool_(rows % 2)}
        return values | ({"rare": torch.tensor([True, False])} if rows == 1 else {})

    trainer = quiet(epochs=1, compute_loss=compute_loss, logger=Logger())
    trainer.fit(new_net(), batches([4, 1]), batches([3, 2]))
    (epoch,) = trainer.history
    assert {name: mean for name, mean in epoch.items() if "loss" not in name} == {
        "epoch": 1,
        "train_rows": 17 / 5,
        "train_is_odd": 1 / 5,
        "train_rare": 0.5,
        "validation_rows": 13 / 5,
        "validation_is_odd": 3 / 5,
    }
    assert [(n, v.get("train_rows")) for n, v in trainer.logger[:3]] == [(4, 4), (2, None), (1, 1)]
    assert trainer.logger[3] == (5, {k: v for k, v in epoch.items() if "validation" in k})


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (lambda loss: None, TypeError, "compute_loss must return the loss tensor.*NoneType"),
        (lambda loss: (loss.expand(4), loss), TypeError, "one number first.*got a tuple"),
        (lambda loss: {"Loss": loss}, TypeError, "'Loss': 'Tensor'"),
        (lambda loss: {"loss": loss.item()}, TypeError, "'loss': 'float'"),
        (lambda loss: {"loss": loss, "name": "a"}, TypeError, "a str as 'name'"),
        (lambda loss: {"loss": loss, "weight": "1"}, TypeError, "a str as 'weight'"),
        (lambda loss: {"loss": loss, "weight": torch.ones(4)}, ValueError, r"\(4,\): take its sum"),
        (lambda loss: {"loss": loss, "weight": -1}, ValueError, "from 0 up, got -1 at step 1"),
        (lambda loss: {"loss": loss, "weight": math.nan}, ValueError, "from 0 up, got nan"),
    ],
)
def test_a_bad_result_is_refused_before_a_weight_changes(result, error, message):
    trainer = quiet(compute_loss=lambda net, batch: result(net(**batch).mean()))
    with pytest.raises(error, match=message):
        trainer.fit(net := new_net(), batches())
    assert same_weights(net, new_net())


def test_evaluate_gives_the_weighted_means_and_changes_nothing():
    net = nn.Sequential(language_model(), nn.BatchNorm1d(9), nn.Dropout(0.5).eval())
    before = copy.deepcopy(net)
    means = by_tokens().evaluate(net, (texts(lengths) for lengths in [[1], [9, 4], [0]]))
    assert same_weights(net, before)
    assert [m.training for m in net.modules()] == [m.training for m in before.modules()]
    expected = token_loss(before.eval(), texts([1, 9, 4]))
    assert means == pytest.approx({name: expected[name].item() for name in ("loss", "accuracy")})


def test_evaluate_agrees_with_validation_under_the_default_rule():
    trainer, data = quiet(epochs=1), batches([2, 5], seed=1)
    trainer.fit(net := new_net(dropout=0.5), batches(), data)
    assert trainer.evaluate(net, data) == {"loss": trainer.history[0]["validation_loss"]}
    with pytest.raises(ValueError, match="batches gave no batches that count"):
        trainer.evaluate(net, [])


def test_an_updates_hook_sees_its_rate_and_the_norm_before_clipping():
    net, seen = language_model(), []
    first = torch.autograd.grad(token_loss(net, texts([3, 4]))["loss"], list(net.parameters()))
    by_tokens(
        epochs=1,
        accumulate_batches=2,
        clip_gradient=0.01,
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        scheduler_every="update",
        callbacks=[Hooks(update=seen.append)],
    ).fit(net, [texts([3]), texts([4]), texts([5])])
    assert [(state.step, state.metrics["learning_rate"]) for state in seen] == [(2, 0.5), (3, 0.25)]
    assert list(seen[0].metrics) == ["loss", "accuracy", "learning_rate", "gradient_norm"]
    norm = torch.cat([gradient.flatten() for gradient in first]).norm()
    torch.testing.assert_close(seen[0].metrics["gradient_norm"].cpu(), norm.cpu())


def test_an_updates_hook_can_stop_the_run():
    seen = []
    hooks = Hooks(seen.append, update=lambda state: state.step > 2)
    quiet(accumulate_batches=2, callbacks=[hooks]).fit(new_net(), batches())
    assert len(seen) == 4


def test_a_callback_and_a_state_need_no_more_than_they_had():
    class Duck:
        on_step_end = on_epoch_end = staticmethod(lambda state: seen.append(state.step))

    seen = []
    quiet(epochs=1, callbacks=[Duck()]).fit(new_net(), batches([1, 1]))
    assert seen == [1, 2, 2]
    assert TrainState(*range(6)).metrics == {}


@pytest.mark.parametrize("stop", [3, 5])
def test_metrics_and_weights_resume(stop, path):
    def run(*callbacks, **options):
        net, seen = language_model(), []
        callbacks = [Hooks(epoch=lambda state: seen.append(str(state.metrics))), *callbacks]
        trainer = by_tokens(accumulate_batches=2, clip_gradient=1, callbacks=callbacks, **options)
        trainer.fit(net, [texts([length]) for length in (1, 9, 4, 2)])
        return trainer.history, net[1].weight.tolist(), seen[-1]

    with pytest.raises(KeyboardInterrupt):
        run(interrupt_at(stop), checkpoint_path=path, checkpoint_every=1)
    assert run(checkpoint_path=path) == run()


def test_a_metric_that_is_a_tensor_is_the_mean_of_its_own_elements():
    def compute_loss(net, batch):
        return {"loss": net.weight.sum(), "accuracy": batch["correct"][batch["mask"]]}

    masks = [[1, 0, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]]
    data = [
        {"correct": torch.full((4,), index == 0), "mask": torch.tensor(mask).bool()}
        for index, mask in enumerate(masks)
    ]
    trainer = quiet(epochs=1, compute_loss=compute_loss, logger=(logger := Logger()))
    trainer.fit(nn.Linear(1, 1), data, data)
    (epoch,) = trainer.history
    assert (epoch["train_accuracy"], epoch["validation_accuracy"]) == (0.2, 0.2)
    logged = [(n, float(each["train_accuracy"])) for n, each in logger if "train_accuracy" in each]
    assert logged == [(1, 1), (4, 0)]
