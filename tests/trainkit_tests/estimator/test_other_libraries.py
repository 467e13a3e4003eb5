"""Steps and generators with the habits of pytorch-ts and GluonTS. `make peers` has theirs."""

import itertools

import numpy as np
import pytest
import torch

from trainkit_estimator import Chain, Identity, PTSPredictor, Standardize, TrainDataLoader

from .models import ForecastEstimator, Hooks, Stream, new_net, quiet, results


class Splitter:
    """Has only `__call__`. It cuts no window or many in training, and else none with a future."""

    def __init__(self, counts=(0, 0, 0, 3), has_empty_future=True):
        self.draws = itertools.cycle(counts)
        self.has_empty_future = has_empty_future

    def __call__(self, entries, is_train):
        for entry in entries:
            series = entry["target"]
            for cut in range(5, 5 + next(self.draws)) if is_train else [len(series)]:
                window = {"past_target": series[cut - 5 : cut]}
                if is_train or self.has_empty_future:
                    window["future_target"] = series[cut : cut + 2]
                    window["future_observed"] = np.ones_like(window["future_target"])
                yield window


class SplitEstimator(ForecastEstimator):
    def __init__(self, make_step, trainer=None):
        super().__init__(trainer)
        self.create_transformation = make_step


SERIES = [{"target": np.arange(12.0)}]


@pytest.mark.parametrize("wrap", [lambda step: step, lambda step: Identity() + step])
def test_a_step_with_only_call_trains_saves_and_loads(wrap, tmp_path):
    estimator = SplitEstimator(lambda: wrap(Splitter(has_empty_future=False)))
    predictor = estimator.train(SERIES)
    predictor.save(tmp_path / "model.pt")
    loaded = estimator.load_predictor(tmp_path / "model.pt")
    assert results(predictor, SERIES).shape == (1, 2)
    assert np.array_equal(results(loaded, SERIES), results(predictor, SERIES))


def test_a_step_with_no_state_does_not_swallow_anothers():
    learned = Chain([Standardize("target")])
    learned.estimate(SERIES)
    with pytest.raises(ValueError, match="Splitter has no load_state_dict"):
        Chain([Splitter()]).load_state_dict(learned.state_dict())


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize(("batches", "windows"), [(None, 3), (4, 8)])
def test_a_pass_that_draws_no_window_by_chance_is_no_error(kind, batches, windows):
    loader = TrainDataLoader(kind(SERIES), Splitter(), 2, None, batches)
    for _ in range(3):
        assert sum(len(batch["past_target"]) for batch in loader) == windows


@pytest.mark.parametrize("has_empty_future", [True, False])
def test_validation_with_no_future_is_refused_before_the_first_step(has_empty_future):
    steps = []
    trainer = quiet(callbacks=[Hooks(steps.append)])
    estimator = SplitEstimator(lambda: Splitter([1], has_empty_future), trainer)
    with pytest.raises(ValueError, match=r"empty .*'future_target'.*Cut with SampleWindows"):
        estimator.train(SERIES, SERIES)
    assert not steps


def test_a_splitter_that_is_told_it_trains_can_validate():
    splitter = Splitter([1])
    estimator = SplitEstimator(lambda: lambda entries, is_train: splitter(entries, True))
    estimator.train(SERIES, SERIES)
    assert estimator.trainer.history[-1]["validation_loss"] > 0


def predictor_with(generator, net=None, **options):
    return PTSPredictor(
        net or new_net(), 2, 1, "H", None, Identity(), forecast_generator=generator, **options
    )


def test_a_generator_is_called_by_keyword_and_what_it_yields_is_the_result():
    def generator(*, inference_data_loader, **others):
        for batch in inference_data_loader:
            yield batch["item_id"], others

    entries = [{"x": np.ones(3), "item_id": i} for i in range(3)]
    predictor = predictor_with(generator, output_transform=max)
    given = {
        "prediction_net": predictor.prediction_net,
        "input_names": ["x", "y"],
        "freq": "H",
        "output_transform": max,
        "num_samples": 7,
    }
    assert list(predictor.predict(entries, num_samples=7)) == [([0, 1], given), ([2], given)]
    assert predictor.lead_time == 0


def test_a_generator_runs_in_eval_mode_and_the_caller_in_its_own():
    def modes():
        return net.training, torch.is_grad_enabled()

    def generator(**_):
        eager = modes()
        return ((eager, modes()) for _ in range(2))

    net = new_net()
    seen = [(result, modes()) for result in predictor_with(generator, net).predict([])]
    assert seen == [(((False, False), (False, False)), (True, True))] * 2


def test_num_samples_needs_a_generator_and_a_generator_must_be_an_instance():
    with pytest.raises(ValueError, match="num_samples=5 needs a forecast_generator"):
        predictor_with(None).predict(SERIES, num_samples=5)
    with pytest.raises(TypeError, match=r"forecast_generator must be an instance .* got <class"):
        predictor_with(Splitter)


def test_a_hugging_face_models_output_with_its_cache_is_taken_whole():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 9, "n_positions": 4}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    batch = dict.fromkeys(["input_ids", "labels"], torch.tensor([[1, 2, 3, 4]]))
    trainer = quiet(compute_loss=lambda net, batch: net(**batch), learning_rate=0.05)
    trainer.fit(net, [batch] * 3)
    assert trainer.history[1]["train_loss"] < trainer.history[0]["train_loss"]
