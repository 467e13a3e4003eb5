"""From a user's batch to the arguments of `forward`."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

from .models import new_net, quiet


def fed(batch, dtype=torch.float32, input_names=None):
    """Return what `forward` got, and the batch's weight in rows."""

    class Net(nn.Linear):
        def forward(self, *args, **kwargs):
            seen.append(args or kwargs)
            return self.weight.sum()

    class Logger:
        def update(self, n, **values):
            seen.append(n)

    seen = []
    quiet(epochs=1, logger=Logger())(Net(1, 1, dtype=dtype), input_names, [batch])
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arrays_become_tensors_of_the_networks_type_however_they_are_nested(dtype):
    array, names = np.ones(3), np.array(["a"])
    (pair, listed, named, labels), _ = fed([(array, 1), [array], {"x": array}, names], dtype)
    assert [pair[0].dtype, listed[0].dtype, named["x"].dtype] == [dtype] * 3
    assert (type(pair), type(listed), pair[1], labels) == (tuple, list, 1, names)


def test_a_network_that_changes_its_input_does_not_change_the_users_array():
    array = np.ones(3, np.float32)
    (tensor,), _ = fed(array)
    assert (tensor.zero_().sum(), array.sum()) == (0, 3)


@pytest.mark.parametrize(
    ("batch", "rows"),
    [
        ((torch.tensor(0.5), "name", torch.ones(3, 2)), 3),
        ((["a", "b"],), 2),
        (({"x": torch.ones(4)},), 4),
        (((torch.ones(5), torch.ones(1)),), 5),
        ((torch.ones(0),), 1),
        (([],), 1),
        ((0.5,), 1),
    ],
)
def test_a_batch_weighs_as_many_rows_as_its_first_input_with_a_length(batch, rows):
    assert fed(batch)[1] == rows


def test_one_name_is_not_taken_for_a_list_of_letters():
    with pytest.raises(TypeError, match="a list of names, or None; got 'xy'"):
        fed({"xy": torch.ones(1)}, input_names="xy")


def test_a_tensor_goes_to_the_networks_device():
    class Net(nn.Linear):
        def to(self, device):
            return self

        def forward(self, x):
            devices.append(x.device.type)
            return self.weight.sum()

    devices = []
    quiet(epochs=1, device="meta")(Net(1, 1), None, [torch.ones(1)])
    assert devices == ["meta"]


def test_batches_in_the_place_of_the_names_do_not_train_on_the_validation_data():
    with pytest.raises(TypeError, match="input_names must be a list of names, or None"):
        quiet()(nn.Linear(1, 1), [(torch.ones(1),)], [(torch.ones(1),)])


def test_a_network_that_takes_no_labels_is_told_to():
    with pytest.raises(TypeError, match=r"2 parts, but Linear.forward takes 1: .* return the loss"):
        quiet()(nn.Linear(1, 1), None, [(torch.ones(1), torch.ones(1))])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("y x", [1, 0, None]),
        ("x z", [0, None, 1]),
        ("inputs labels", [0, 1, None]),
        ("x label", [0, 1, None]),
        ("y features", [1, 0, None]),
        ("id z y x", [3, 2, 1]),
    ],
)
def test_a_named_tuples_fields_go_by_name_and_any_others_in_order(fields, expected):
    class Net(nn.Linear):
        def forward(self, x, y=None, z=None):
            seen.extend([x, y, z])
            return self.weight.sum()

    seen, kind = [], namedtuple("Batch", fields)
    quiet(epochs=1).fit(Net(1, 1), [kind(*range(len(kind._fields)))])
    assert seen == expected


def test_a_named_tuple_that_leaves_a_choice_of_fields_is_refused():
    with pytest.raises(TypeError, match=r"3 parts, but Regression.forward takes 2"):
        quiet().fit(new_net(), [namedtuple("Batch", "id x label")(*torch.ones(3, 1, 3))])


def test_an_array_in_a_class_of_the_users_stays_an_array_and_is_counted():
    inner = namedtuple("Inner", "x")(np.ones(3))
    (given,), rows = fed((inner,))
    assert (given is inner, rows) == (True, 3)
