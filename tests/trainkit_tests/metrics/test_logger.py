"""The logger's meters and strings."""

import collections
import math

import pytest

from trainkit_metrics import MetricLogger, SmoothedValue


def test_meters_appear_on_first_use_and_none_is_skipped():
    logger = MetricLogger(unused=None).update(n=3, loss=1.0, lr=None).update(loss=5)
    logger.meters["acc1"].update(50, n=32)
    logger.update(absent=None).update_list(top5=(i for i in range(4)), nothing=None)
    assert logger.as_dict() == {"loss": 2, "acc1": 50, "top5": 1.5}
    assert list(logger.meters) == ["unused", "loss", "acc1", "top5"]
    assert (logger.acc1.name, logger.top5.count) == ("acc1", 4)
    with pytest.raises(AttributeError, match=r"no 'los'.*'loss'"):
        _ = logger.los


def test_a_users_own_dict_of_meters_creates_them():
    logger = MetricLogger()
    logger.meters = collections.defaultdict(lambda: SmoothedValue(1, "{avg}"))
    assert str(logger.update(x=1.0).update(x=2.0)) == "x: 2.0"


def test_reset_keeps_formats_and_windows():
    logger = MetricLogger().add_meter("x", SmoothedValue(1, "{avg}")).update(x=9.0).reset()
    assert logger.as_dict() == {}
    assert str(logger.update_list(x=[1, 2])) == "x: 2.0"


def test_a_subclassed_meter_sees_each_value():
    class Doubling(SmoothedValue):
        def update(self, value, n=1):
            return super().update(2 * value, n)

    logger = MetricLogger().add_meter("x", Doubling())
    assert list(logger.update(x=1.0).update(x=2.0).update(x=3.0).x.deque) == [2, 4, 6]


@pytest.mark.parametrize("name", ["time", "memory", "strip", "self", "meters", "val/loss"])
def test_any_name_is_shown_with_its_own_value(name, capsys):
    logger = MetricLogger()
    for _ in logger.log_every([0], verbose=3):
        logger.update(**{name: 7.0})
    assert str(logger) == f"{name}: 7.000"
    assert capsys.readouterr().out.startswith(f"{name}: 7.000 ")


def test_fields_are_padded_and_never_run_together_or_lose_a_digit():
    logger = MetricLogger(meter_length=12).update(a=1, validation_loss=12345.678, b=2)
    assert str(logger) == "a: 1.000    validation_loss: 12345.678 b: 2.000"
    assert logger.get_str(strip=False).endswith("b: 2.000    ")
    assert str(MetricLogger("\t", 0).update(a=1, b=2)) == "a: 1.000\tb: 2.000"


def test_only_text_is_cut():
    logger, text = MetricLogger(), "a very long and wordy remark"
    assert logger.get_str(note=text, a=1) == "note: a very lon... a: 1"
    assert logger.get_str(cut_too_long=False, note=text) == f"note: {text}"
    assert logger.get_str(a=f"{text} 12", b=10**30) == f"a: {text} 12 b: {10**30}"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda logger: logger.update(a=1.0, new=2.0, b="x"), TypeError, "'b' .* got 'x'"),
        (lambda logger: logger.update(new="1.5"), TypeError, "'new' .* got '1.5'"),
        (lambda logger: logger.update(a=1.0, b=[1, 2]), TypeError, r"'b' .* got \[1, 2\]"),
        (lambda logger: logger.update(a=1j), TypeError, "'a' .* got 1j"),
        (lambda logger: logger.update(a=1.0, b=10**400), OverflowError, "too large"),
        (lambda logger: logger.update(n=-1, new=1.0, a=1.0), ValueError, "n .* 'new' .* got -1"),
        (lambda logger: logger.update(n=math.nan, a=1.0), ValueError, "n .* 'a' .* got nan"),
        (lambda logger: logger.update(n=None, a=1.0), TypeError, "n .* 'a' .* got None"),
        (lambda logger: logger.a.update(1.0, n=-1), ValueError, "n .* 'a' .* got -1"),
        (lambda logger: logger.update_list(a={0: 1}), TypeError, "'a' needs a list"),
        (lambda logger: logger.add_meter(1, SmoothedValue()), TypeError, "a name .* got 1"),
        (lambda logger: logger.load_state_dict([]), ValueError, "format version None"),
        (lambda logger: MetricLogger(None), TypeError, "delimiter .* got None"),
        (lambda logger: logger.update({"a": 1.0}), TypeError, r"got \{'a': 1.0\} with no name"),
        (lambda logger: logger.update(0.5), TypeError, r"0.5 with no name: use update\(loss="),
        (lambda logger: logger.update(3), TypeError, "3 with no name"),
        (lambda logger: logger.update(0.5, a=1.0), TypeError, "0.5 with no name"),
        (lambda logger: logger.update(3, n=32, a=1.0), TypeError, "3 with no name"),
        (lambda logger: logger.update(32, 3, a=1.0), TypeError, "3 with no name"),
        (lambda logger: logger.a.update(None), TypeError, "'a' .* got None"),
        (lambda logger: logger.a.update_list([1, "x"]), TypeError, "'a' .* got 'x'"),
        (lambda logger: logger.update_list(a=[1], new=[2, "x"]), TypeError, "'new' .* got 'x'"),
        (lambda logger: logger.update_list(a=3), TypeError, "'a' needs a list .* got 3"),
        (
            lambda logger: logger.create_meters(a=None, b="{x}"),
            ValueError,
            "'{x}' of the meter 'b'",
        ),
        (lambda logger: logger.add_meter("a", "{avg}"), TypeError, "got 'a', '{avg}'"),
        (lambda logger: logger.log_every(5), TypeError, "iterable .* got 5"),
        (lambda logger: logger.log_every([], 0), ValueError, "print_freq .* got 0"),
        (lambda logger: logger.log_every([], indent=-1), ValueError, "indent .* got -1"),
        (lambda logger: logger.log_every([], progress=True), TypeError, "progress .* got True"),
        (lambda logger: logger.log_every([], write="a.log"), TypeError, "write .* got 'a.log'"),
        (lambda logger: logger.log_every([], 1, "", -1), ValueError, "n_iterations .* got -1"),
        (lambda logger: logger.log_every([], 1, "", 2.5), TypeError, "n_iterations .* got 2.5"),
        (lambda logger: logger.log_every([], 1, "", 5, -1), ValueError, "start_iteration .* -1"),
        (lambda logger: logger.log_every([], 1, "", 5, 0, 2), TypeError, r"5, 0, 2\): .* by name"),
        (lambda logger: logger.log_every([], 1, "", True), TypeError, r"True\): pass tqdm"),
        (lambda logger: MetricLogger(output_file=1), TypeError, "output_file .* got 1"),
    ],
)
def test_bad_input_is_named_and_changes_no_meter(call, error, message):
    logger = MetricLogger().update(a=5.0)
    before = logger.state_dict()
    with pytest.raises(error, match=message):
        call(logger)
    assert logger.state_dict() == before


def test_a_weight_needs_no_values_and_a_batch_size_needs_no_name():
    logger = MetricLogger().update().update(n=32).update(n=0.5).update(n=0.5, loss=None)
    assert not logger.meters
    assert logger.update(3, loss=1.0).update(n=0.5, loss=1.0).loss.count == 3.5


def test_text_is_cut_only_if_it_is_a_long_string_and_keeps_a_few_letters():
    logger = MetricLogger()
    assert logger.get_str(note="short", tags=["a wordy", "list of remarks"]) == (
        "note: short         tags: ['a wordy', 'list of remarks']"
    )
    assert logger.get_str(a_name_as_long_as_the_field="a wordy remark").endswith(": a wor...")


def test_an_added_meter_takes_its_name_unless_it_has_one():
    logger = MetricLogger(" ", 0).add_meter("a", SmoothedValue(fmt="{name}"))
    assert str(logger.add_meter("b", SmoothedValue("own", fmt="{name}"))) == "a: a b: own"


def test_with_no_padding_no_text_is_cut():
    assert MetricLogger(meter_length=0).get_str(note="a wordy remark") == "note: a wordy remark"
