"""Where the trainer or the estimator would have to guess, it has a rule. Right programs pass it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import trainkit_estimator as kit

from .models import DEVICE, Forecaster, Hooks, Stream, batches, interrupt_at, new_net, quiet

ROWS = [{"x": [i / 40], "y": [3 * i / 40]} for i in range(40)]
INPUTS = [{"x": row["x"]} for row in ROWS]


class Line(nn.Linear):
    def __init__(self, offset=0.0):
        super().__init__(1, 1)
        self.offset = offset

    def forward(self, x, scale=None, y=None):
        guess = super().forward(x if scale is None else x * scale)
        return guess if y is None else (guess - y) ** 2


class Estimator(kit.PTSEstimator):
    def __init__(self, new_net=Line, transformation=None, predict_with=None, **options):
        super().__init__(quiet(**options))
        self.new_net = new_net
        self.transformation = transformation or kit.Identity()
        self.predict_with = predict_with or (lambda net: net)

    def create_transformation(self):
        return self.transformation

    def create_training_network(self, device):
        return self.new_net()

    def create_predictor(self, transformation, net, device):
        return kit.PTSPredictor(self.predict_with(net), 32, None, None, device, transformation)


# ---- The same arguments in training and in prediction --------------------------------------------


@pytest.mark.parametrize("predict_with", [None, copy.deepcopy])
@pytest.mark.parametrize("label", [float, bool])
def test_rows_that_still_hold_their_label_are_refused_also_after_loading(predict_with, label, path):
    class Either(Line):
        def forward(self, x, y=None):
            return super().forward(x, y=None if y is None else y.float())

    rows = [{**row, "y": [label(row["y"][0])]} for row in ROWS]
    estimator = Estimator(Either, predict_with=predict_with)
    (predictor := estimator.train(rows)).save(path)
    for each in predictor, estimator.load_predictor(path):
        assert len(list(each.predict(INPUTS))) == 40
        with pytest.raises(ValueError, match=r"gets \['y'\] as it did in training"):
            next(each.predict(rows))


def test_a_predictor_of_format_3_knows_its_label_too(path):
    Estimator().train(ROWS).save(path)
    saved = torch.load(path, weights_only=True)
    del saved["labels"]
    torch.save({**saved, "version": 3}, path)
    with pytest.raises(ValueError, match=r"gets \['y'\]"):
        next(Estimator().load_predictor(path).predict(ROWS))


def test_a_label_under_another_name_is_refused_before_training():
    estimator = Estimator(callbacks=[Hooks(lambda state: pytest.fail("It took a step"))])
    with pytest.raises(ValueError, match=r"none of \['scale', 'y'\].*\['x', 'label'\]"):
        estimator.train([{"x": row["x"], "label": row["y"]} for row in ROWS])


def test_an_optional_input_is_no_label():
    predictor = Estimator().train([{**row, "scale": [2.0]} for row in ROWS])
    (scaled,) = predictor.predict([{"x": [1.0], "scale": [2.0]}])
    assert scaled == next(predictor.predict([{"x": [2.0]}]))


def test_with_a_compute_loss_forward_may_get_the_same_arguments(path):
    def compute_loss(net, batch):
        return (net(batch["x"], batch["scale"]) - batch["label"]) ** 2

    rows = [{"x": row["x"], "scale": [1.0], "label": row["y"]} for row in ROWS]
    Estimator(compute_loss=compute_loss).train(rows).save(path)
    assert len(list(Estimator().load_predictor(path).predict(rows))) == 40


def test_a_network_that_the_estimator_switches_may_get_the_same_arguments():
    class Switched(Line):
        def forward(self, x, y=None):
            guess = super().forward(x)
            return guess if self.offset else (guess - x) ** 2

    def switch(net):
        net.offset = 1.0
        return net

    estimator = Estimator(Switched, predict_with=switch, learning_rate=0.1, epochs=20)
    for rows in ROWS, INPUTS:
        assert next(estimator.train(rows).predict(rows[20:])) == pytest.approx(0.5, abs=0.05)


def test_a_standardized_input_gets_advice_for_a_probability_too():
    with pytest.raises(ValueError, match="such as a probability, return outputs as they are"):
        Estimator(transformation=kit.Standardize("target")).train([{"target": [1.0], **ROWS[1]}])


# ---- Attributes that are not saved ---------------------------------------------------------------


@pytest.mark.parametrize(
    "holding",
    [torch.tensor, np.array, lambda x: [torch.tensor(x)], lambda x: {"a": np.full(3, x)}],
)
@pytest.mark.parametrize("other", [0.0, None])
def test_a_tensor_or_array_that_differs_on_loading_is_refused(holding, other, path):
    def estimator(value):
        return Estimator(lambda: Line(None if value is None else holding(value)))

    estimator(150.0).train(ROWS).save(path)
    estimator(150.0001).load_predictor(path)  # Another machine may round it otherwise.
    with pytest.raises(ValueError, match=r"Line.offset had other values.*register_buffer"):
        estimator(other).load_predictor(path)
    estimator(other).load_predictor(path, strict=False)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_weight_that_is_derived_from_parameters_may_differ(norm, path):
    trained = Estimator(lambda: norm(Line())).train(ROWS)
    trained.save(path)
    loaded = Estimator(lambda: norm(Line()), seed=1).load_predictor(path)
    assert next(loaded.predict(INPUTS[9:])) == next(trained.predict(INPUTS[9:]))


def test_what_a_transform_has_learned_and_saves_may_differ(path):
    estimator = Estimator(transformation=kit.Standardize("x"))
    estimator.train(ROWS).save(path)
    assert estimator.load_predictor(path).input_transform.mean == pytest.approx(19.5 / 40)


# ---- Series --------------------------------------------------------------------------------------


@pytest.mark.parametrize("kind", [list, Stream])
def test_a_pass_has_as_many_windows_as_fit_into_each_series(kind):
    series = [{"target": np.ones(length), "id": length} for length in (5000, 40, 9)]
    loader = kit.TrainDataLoader(kind(series), kit.SampleWindows(12, 4), 32, None, None)
    ids = [each for batch in loader for each in batch["id"].tolist()]
    assert [ids.count(length) for length in (5000, 40, 9)] == [312, 2, 1]
    if kind is list:
        assert len(loader) == 10
    else:
        with pytest.raises(TypeError, match="length of a pass is unknown"):
            len(loader)


def test_an_estimator_makes_such_a_pass():
    steps = []
    options = {"num_batches_per_epoch": None, "epochs": 1, "callbacks": [Hooks(steps.append)]}
    estimator = Estimator(lambda: Forecaster(12, 4), kit.SampleWindows(12, 4), **options)
    estimator.train([{"target": np.sin(np.arange(640))}])
    assert len(steps) == 10


@pytest.fixture
def days():
    pandas = pytest.importorskip("pandas")
    return pandas.DataFrame({"day": np.arange(70.0)}, pandas.date_range("2024-01-01", periods=70))


def windows_of(entry, is_standardized):
    chain = kit.Chain([kit.Standardize("day")] * is_standardized)
    chain.estimate([entry])
    chain += kit.SampleWindows(3, 2, covariates=["day"])
    return list(kit.InferenceDataLoader([entry], chain, 1, None))


@pytest.mark.parametrize("is_standardized", [False, True])
@pytest.mark.parametrize("index", [None, "to_period", "as text"])
def test_a_covariate_with_other_dates_than_the_target_is_refused(is_standardized, index, days):
    if index:
        days.index = days.index.to_period() if index == "to_period" else days.index.astype(str)
    target = days["day"][:40]
    windows_of({"target": target, "day": days}, is_standardized)
    for other in days[5:], days.drop(days.index[20]):
        with pytest.raises(ValueError, match=r"'day' of entry 0 has the date .*2024-01.*reindex"):
            windows_of({"target": target, "day": other}, is_standardized)


def test_the_dates_are_compared_with_no_loader_too_but_not_the_numbers_of_rows(days):
    windows = kit.SampleWindows(3, 2, past_covariates=["day"])
    with pytest.raises(ValueError, match="has the date"):
        list(windows([{"target": days[:40], "day": days[5:]}], False))
    (window,) = windows([{"target": days[:40], "day": days[5:].reset_index(drop=True)}], False)
    assert window["past_day"].ravel().tolist() == [42, 43, 44]


# ---- The trainer ---------------------------------------------------------------------------------


def pretrained():
    """Return a small OPT, whose dropout is no layer, as `from_pretrained` would leave it."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 16, "num_attention_heads": 2}
    sizes |= {"vocab_size": 50, "num_hidden_layers": 1}
    config = transformers.OPTConfig(tie_word_embeddings=False, **sizes)
    return transformers.OPTForCausalLM(config).eval()


def fit_on_tokens(model, is_wrapped):
    def compute_loss(_, ids):
        return model(input_ids=ids, labels=ids)

    net = nn.ModuleList([model]) if is_wrapped else model
    quiet(epochs=1, compute_loss=compute_loss).fit(net, [torch.arange(3, 19).view(2, 8)])


@pytest.mark.cpu
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("trained", ["", "layers.0.", "q_proj"])
def test_a_pretrained_model_is_not_trained_in_eval_mode(trained, is_wrapped):
    model = pretrained()
    for name, weight in model.named_parameters():
        weight.requires_grad_(trained in name)
    with pytest.raises(ValueError, match="trained in eval mode"):
        fit_on_tokens(model, is_wrapped)
    fit_on_tokens(model.train(), is_wrapped)


@pytest.mark.cpu
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_head_on_its_frozen_backbone_may_train_in_eval_mode(is_wrapped):
    model = pretrained()
    model.model.requires_grad_(False)
    before = model.lm_head.weight.clone()
    fit_on_tokens(model, is_wrapped)
    assert not model.lm_head.weight.equal(before)


def test_a_run_that_puts_its_network_in_eval_mode_resumes(path):
    switch = Hooks(update=lambda state: state.net.eval() is None)
    options = {"checkpoint_path": path, "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        quiet(callbacks=[switch, interrupt_at(3)], **options).fit(new_net(), batches())
    quiet(**options).fit(net := new_net(), batches())
    assert not net.training


@pytest.mark.cpu
def test_autocast_sees_weights_that_the_step_swaps_in():
    def compute_loss(net, x):
        output = net(x)
        with torch.no_grad():
            live = net.weight.clone()
            net.weight.data.zero_()
            references.append(net(x).abs().max().item())
            net.weight.data.copy_(live)
        return output.square().mean()

    references = []
    trainer = quiet(compute_loss=compute_loss, autocast_dtype=torch.bfloat16)
    trainer.fit(nn.Linear(2, 1, bias=False), [torch.ones(4, 2)])
    assert references == [0, 0]


def test_a_batch_with_no_label_that_counts_gets_the_advice_that_mends_it():
    def compute_loss(net, labels):
        logits = net(torch.ones(2, 1, device=DEVICE))
        return {"loss": nn.functional.cross_entropy(logits, labels)}

    def weighed(net, labels):
        return {**compute_loss(net, labels), "weight": (labels != -100).sum()}

    data = [torch.tensor([0, 1]), torch.tensor([-100, -100])]
    with pytest.raises(FloatingPointError, match=r'all are -100, .* their count as "weight"'):
        quiet(compute_loss=compute_loss).fit(nn.Linear(1, 2), data)
    quiet(compute_loss=weighed).fit(net := nn.Linear(1, 2), data)
    assert net.weight.isfinite().all()


@pytest.mark.cpu
def test_a_batch_of_weight_0_leaves_no_nan_in_a_sparse_gradient():
    def compute_loss(net, count):
        return {"loss": net(torch.tensor([1])).sum() / count, "weight": count}

    table = nn.Embedding(3, 2, sparse=True)
    options = {"compute_loss": compute_loss, "optimizer": lambda p: torch.optim.SGD(p, 1)}
    quiet(**options).fit(table, [torch.tensor(0), torch.tensor(1)])
    assert table.weight.isfinite().all()
