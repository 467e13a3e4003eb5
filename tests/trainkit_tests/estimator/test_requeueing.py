"""A run that is stopped anywhere in its epoch, and started again, counts nothing twice."""

import dataclasses
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from trainkit_estimator import Checkpoint

from .loops import new_process
from .models import Stream


def saved_step(path):
    return torch.load(path, weights_only=True)["step"] if path.exists() else None


def assert_resumes(train, path, stop):
    """`train(path, stop)` returns None where it stops, and else its result."""
    assert train(path, stop) is None
    new_process()
    assert train(path, None) == train(None, None)


# ---- Points in an epoch --------------------------------------------------------------------------


@pytest.mark.parametrize("inner", ["batches", "steps"])
@pytest.mark.parametrize(
    "stop", ["first save", "a batch", "the batches", "validation", "last save"]
)
def test_each_line_of_an_epoch_counts_once(inner, stop, path):
    def train(path, stop):
        def passes(line):
            lines.append((line, sums["count"], rng.random()))
            return (epoch, line) != (2, stop)

        lines, sums, rng, loader = [], {"count": 0}, random.Random(0), range(3)
        checkpoint = Checkpoint(path, {"lines": lines, "sums": sums, "rng": rng}, every=1)
        for epoch in checkpoint.epochs(3):
            sums["count"] = 0
            passes("start")
            checkpoint.save()
            if not passes("first save"):
                return None
            is_steps = inner == "steps"
            for batch in (
                checkpoint.steps(3 * epoch, loader) if is_steps else checkpoint.batches(loader)
            ):
                sums["count"] += 1
                if batch == 1 and not passes("a batch"):
                    return None
            local = 1 / sums["count"] + rng.random()
            if not passes("the batches"):
                return None
            with checkpoint.validation([1]):
                if not passes("validation"):
                    return None
            checkpoint.save()
            if not passes("last save"):
                return None
            lines.append(local)
        return lines

    assert_resumes(train, path, stop)


def test_a_group_that_is_added_between_the_batches_and_validation_is_added_once(path):
    def train(path, stop):
        net = nn.Linear(1, 1)
        optimizer = torch.optim.SGD([net.weight], 0.1)
        checkpoint = Checkpoint(path, {"net": net, "optimizer": optimizer})
        for epoch in checkpoint.epochs(2):
            list(checkpoint.batches(range(2)))
            if epoch == 1:
                optimizer.add_param_group({"params": [net.bias]})
            with checkpoint.validation([1]):
                if epoch == stop:
                    return None
        return len(optimizer.param_groups)

    assert_resumes(train, path, stop=1)


@pytest.mark.parametrize("stop", [1, 2])
def test_code_that_runs_again_finds_the_numbers_that_it_found_before(stop, path):
    def train(path, stop):
        seen, state = [], {"best": 9.0, "level": 0, "steps": 0}
        checkpoint = Checkpoint(path, {"state": state, "seen": seen}, every=1)
        for epoch in checkpoint.epochs(3):
            state["level"] += 1
            level = state["level"]
            list(checkpoint.batches(range(2)))
            state["steps"] += 1
            if 1 / epoch < state["best"]:
                state["best"] = 1 / epoch
                checkpoint.save()
                if epoch == stop:
                    return None
            seen.append(level)
        return state, seen

    assert_resumes(train, path, stop)


def test_after_a_save_that_does_not_come_again_a_scheduler_and_a_log_are_right(path):
    def train(path, stop):
        optimizer, log = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0), []
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        checkpoint = Checkpoint(path, {"optimizer": optimizer, "scheduler": scheduler, "log": log})
        for epoch in checkpoint.epochs(3):
            for _ in checkpoint.batches(range(2)):
                optimizer.step()
            scheduler.step()
            log.append(optimizer.param_groups[0]["lr"])
            if epoch == stop:  # As at a time limit.
                return checkpoint.save()
        return log

    train(path, 2)
    with pytest.warns(RuntimeWarning, match="did not come again to the save"):
        assert train(path, None) == [0.5, 0.25, 0.125]


def test_an_average_that_is_swapped_in_before_validation_is_not_saved(path):
    def train(path, stop):
        weight, average = nn.Parameter(torch.zeros(1)), torch.zeros(1)
        optimizer = torch.optim.SGD([weight], 0.1)
        checkpoint = Checkpoint(path, {"optimizer": optimizer, "average": average})
        for epoch in checkpoint.epochs(3):
            for _ in checkpoint.batches(range(2)):
                optimizer.zero_grad()
                (weight - 3).square().sum().backward()
                optimizer.step()
                average.lerp_(weight.detach(), 0.1)
            live = weight.detach().clone()
            weight.data.copy_(average)
            with checkpoint.validation([1]):
                if epoch == stop:
                    return None
            weight.data.copy_(live)
        return weight.item()

    assert_resumes(train, path, stop=2)


class Meter:
    total = 0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def sum_of_kind(kind):
    """Return a part, and the functions that add to it, read it and reset it."""
    if kind == "list":
        return (part := []), part.append, lambda: sum(part), part.clear
    if kind == "tensor":
        return (part := torch.zeros(())), part.add_, part.item, part.zero_
    if kind == "array":
        return {"sum": (part := np.zeros(1))}, part.__iadd__, part.item, lambda: part.fill(0)
    if kind == "torchmetrics":
        part = pytest.importorskip("torchmetrics").SumMetric()
        return part, part.update, lambda: part.compute().item(), part.reset
    part = Meter()
    return (
        part,
        lambda value: setattr(part, "total", part.total + value),
        lambda: part.total,
        lambda: setattr(part, "total", 0),
    )


@pytest.mark.parametrize("kind", ["list", "tensor", "array", "torchmetrics", "object"])
def test_a_sum_that_is_read_and_reset_before_validation_is_read_again(kind, path):
    def train(path, stop):
        (part, add, read, reset), log = sum_of_kind(kind), []
        checkpoint = Checkpoint(path, {"sum": part, "log": log})
        for epoch in checkpoint.epochs(3):
            for value in checkpoint.batches([1.0, 2.0]):
                add(value * epoch)
            total = read()
            reset()
            with checkpoint.validation([1]):
                if epoch == stop:
                    return None
            log.append(total)
        return log

    assert train(path, 2) is None
    assert_resumes(train, path, stop=2)


class Asked:
    """A stream with a state, and no length."""

    position = 0

    def __iter__(self):
        while self.position < 3:
            self.position += 1
            yield self.position
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class TooShort(Stream):
    def __len__(self):
        return 1


@pytest.mark.parametrize(
    ("loader", "expected"),
    [
        (lambda: Stream([1, 2, 3]), [None, 1, 2, 2, 3, 4, 5, 5]),
        (Asked, [None, 1, 2, 2, 3, 4, 5, 5]),
        (lambda: TooShort([1, 2, 3]), [None, None, 2, 2, 3, 3, 5, 5]),
    ],
)
def test_a_stream_is_not_saved_after_its_last_batch_either(loader, expected, path):
    checkpoint, loader, found = Checkpoint(path, {}, every=1), loader(), []
    for _ in checkpoint.epochs(2):
        found += [saved_step(path) for _ in checkpoint.batches(loader)]
        found.append(saved_step(path))
    assert found == expected


@pytest.mark.parametrize("stop", [2, 3, 6])
def test_the_batch_that_was_loaded_to_know_that_is_not_lost(stop, path):
    def train(path, stop):
        seen, loader = [], Asked()
        checkpoint = Checkpoint(path, {"seen": seen}, seed=0, every=1)
        for _ in checkpoint.epochs(2):
            for batch in checkpoint.batches(loader):
                if checkpoint.step == stop:
                    return None
                seen.append((batch, random.random()))
        return seen

    assert_resumes(train, path, stop)


def test_a_save_waits_for_gradients_that_a_graph_accumulates_unseen(path):
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.zeros(1)
    optimizer, found = torch.optim.SGD([weight], 0.1), []
    for step in Checkpoint(path, {"optimizer": optimizer}, every=4).steps(9):
        weight.grad.data += 1  # As a replay does, it leaves the version as it is.
        if step % 3 == 0:
            optimizer.step()
            weight.grad.data.zero_()
        found.append(saved_step(path))
    assert set(found) == {None, 6}


# ---- Samplers and batches ------------------------------------------------------------------------


class Told:
    """A sampler that shuffles its own list in place: as it is told the epoch, later, or never."""

    def __init__(self, when):
        self.when = when
        self.rows = list(range(12))
        Told.passes = 0

    def set_epoch(self, epoch):
        self.epoch = epoch
        if self.when == "set_epoch":
            random.shuffle(self.rows)

    def __len__(self):
        return 12

    def __iter__(self):
        Told.passes += 1
        rows = self.rows if self.when == "iter" else list(self.rows)
        random.Random(self.epoch).shuffle(rows)
        return iter(rows)


def rows_of(new_sampler):
    def train(path, stop):
        seen, loader = [], DataLoader(range(12), 4, sampler=new_sampler())
        checkpoint = Checkpoint(path, {"seen": seen}, seed=0, every=1)
        for _ in checkpoint.epochs(4):
            for batch in checkpoint.batches(loader):
                if checkpoint.step == stop:
                    return None
                seen += batch.tolist()
        return seen

    return train


@pytest.mark.parametrize("when", ["set_epoch", "iter"])
def test_a_sampler_with_set_epoch_that_shuffles_in_place_resumes_in_its_order(when, path):
    assert_resumes(rows_of(lambda: Told(when)), path, stop=11)


def test_one_that_only_the_epoch_decides_is_not_run_through_all_earlier_passes(path):
    train = rows_of(lambda: Told("never"))
    train(path, 11)
    train(path, None)
    assert Told.passes == 2


def test_a_sampler_whose_order_cannot_be_seeded_gets_a_warning(path):
    class Unseeded(Told):
        def __iter__(self):
            return iter(orders.pop())

    orders = [range(12)] * 4 + [range(11, -1, -1)]
    train = rows_of(lambda: Unseeded("never"))
    train(path, 2)
    with pytest.warns(RuntimeWarning, match="begins with another batch"):
        train(path, None)


Pair = namedtuple("Pair", "x name")


@dataclasses.dataclass
class Sample:
    x: torch.Tensor


@pytest.mark.parametrize("holder", [lambda x: Pair(x, "a"), Sample])
def test_a_group_keeps_what_a_collate_function_refills(holder):
    buffer = torch.zeros(1)
    loader = DataLoader(range(3), collate_fn=lambda rows: holder(buffer.fill_(rows[0])))
    (group,) = Checkpoint(None, {}).steps(3, loader, group=3)
    assert [batch.x.item() for batch in group] == [0, 1, 2]


# ---- What comes back -----------------------------------------------------------------------------


@dataclasses.dataclass
class Cosine:
    """A scheduler of one's own, with no name or base class that says so."""

    opt: torch.optim.Optimizer
    length: int
    steps: int = 0

    def step(self):
        self.steps += 1
        self.opt.param_groups[0]["lr"] = np.cos(self.steps / self.length)

    def state_dict(self):
        return {"length": self.length, "steps": self.steps}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_scheduler_of_ones_own_takes_a_longer_schedule(path):
    for length in 3, 6:
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)
        scheduler = Cosine(optimizer, length)
        for _ in Checkpoint(path, {"optimizer": optimizer, "scheduler": scheduler}).steps(length):
            scheduler.step()
    assert (scheduler.steps, optimizer.param_groups[0]["lr"]) == (6, np.cos(1))


def test_an_agent_that_holds_its_optimizer_is_no_scheduler(path):
    class Agent:
        def __init__(self):
            self.net = nn.Linear(1, 1)
            self.optimizer = torch.optim.SGD(self.net.parameters(), 1.0)
            self.state_dict = self.net.state_dict
            self.load_state_dict = self.net.load_state_dict

    Checkpoint(path, {"agent": (first := Agent())}).save()
    Checkpoint(path, {"agent": (second := Agent())})
    assert second.net.weight == first.net.weight


def test_a_numpy_scalar_comes_back_with_its_type_and_is_not_taken_for_changed(path, caplog):
    values = [np.float32(0.1), np.float64(0.1), np.int8(3), np.uint64(2**64 - 1), np.bool_(True)]
    for steps, notes in (1, {"values": values, (np.int64(1), "a"): 2}), (2, {}):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], np.float32(0.1))
        list(Checkpoint(path, {"notes": notes, "optimizer": optimizer}).steps(steps))
    assert (repr(notes["values"]), notes[1, "a"]) == (repr(values), 2)
    assert list(map(type, notes["values"])) == list(map(type, values))
    assert "new values" not in caplog.text


def test_a_list_that_doubles_itself_40_times_resumes_into_its_like(path):
    for leaf in 1, 2:
        tree = [leaf]
        for _ in range(40):
            tree = [tree, tree]
        Checkpoint(path, {"tree": tree}).save()
    for _ in range(40):
        tree = tree[1]
    assert tree == [1]


@pytest.mark.parametrize("last", [None, torch.full((2,), 0.1, dtype=torch.float64)])
def test_a_buffer_that_the_run_drops_or_gives_another_dtype_resumes(last, path):
    for steps in 1, 2, 3:
        net = nn.Module()
        net.register_buffer("queue", torch.zeros(2))
        for step in Checkpoint(path, {"net": net}).steps(steps):
            if step == 1:
                net.queue = last
    assert repr(net.queue) == repr(last)


def test_an_optimizer_keeps_the_tensors_that_a_graph_has_captured(path):
    for steps in 3, 0:
        weight = nn.Parameter(torch.ones(1))
        weight.grad = torch.ones(1)
        optimizer = torch.optim.SGD([weight], 0.5, momentum=0.5)
        optimizer.step()  # The warm-up before a capture.
        rate = optimizer.param_groups[0]["lr"] = torch.tensor(0.5)
        momentum = optimizer.state[weight]["momentum_buffer"]
        checkpoint = Checkpoint(path, {"optimizer": optimizer})
        rate.sub_(steps / 12)
        momentum.add_(steps)
        checkpoint.save()
    assert optimizer.param_groups[0]["lr"] is rate
    assert optimizer.state[weight]["momentum_buffer"] is momentum
    assert (rate.item(), momentum.item()) == (0.25, 4)


def test_tensors_that_the_run_made_come_back_on_the_loops_device(lazy, path):
    for _ in range(2):
        carried, replay = {"hidden": torch.zeros(2), "host": None}, []
        parts = {"net": nn.Linear(1, 1).to(lazy), "carried": carried, "replay": replay}
        checkpoint = Checkpoint(path, parts)
        if not checkpoint.resumed:
            carried.update(hidden=torch.ones(2, device=lazy), host=torch.ones(2))
            replay.append(torch.ones(2, device=lazy))
            checkpoint.save()
    devices = [tensor.device.type for tensor in (carried["hidden"], replay[0], carried["host"])]
    assert devices == ["lazy", "lazy", "cpu"]
    Checkpoint.load(path, {"replay": (replay := [])})
    assert replay[0].is_cpu


# ---- Several ranks -------------------------------------------------------------------------------


def test_ranks_get_back_tensors_that_differ_only_slightly_or_in_their_order(forks, tmp_path):
    (tmp_path / "script.py").write_text("""
import os, torch, trainkit_estimator as kit
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
def tensors():
    signs = torch.ones(9000)
    made = {
        "order": torch.arange(9000).roll(rank * 1021),
        "one bit": torch.cat([signs, torch.tensor([0.0 * (-1) ** rank]), signs]),
        "signs": signs * (-1) ** rank,
        "mask": torch.arange(9000) % 2 == rank,
        "half": torch.eye(99).bfloat16().roll(rank, 0).t(),
        "sparse": torch.eye(3).roll(rank, 0).to_sparse(),
        "small": (signs + rank).to(getattr(torch, "float8_e5m2", torch.int8))[:9],
        "equal": torch.arange(10.0**6),
    }
    return {name: [tensor] for name, tensor in made.items()}
log = {"log": ["on rank 1 alone"]} if rank else {}
kit.Checkpoint("run.pt", {**tensors(), "all": tensors(), **log}).save()
parts = {"all": {}, **{name: [] for name in [*tensors(), *log]}}
list(kit.Checkpoint("run.pt", parts).steps(1))
bits = lambda held: held[0].to_dense().contiguous().view(torch.uint8).tolist()
for name, held in tensors().items():
    assert bits(parts[name]) == bits(parts["all"][name]) == bits(held), name
assert parts.get("log") == log.get("log")
torch.distributed.barrier()
os._exit(0)
""")
    forks.run(tmp_path / "script.py", ranks=2)
    assert (tmp_path / "run.pt").stat().st_size < 2.5 * 4 * 10**6


def test_a_stream_that_accelerate_shares_out_has_each_sample_once(forks, tmp_path):
    pytest.importorskip("accelerate")
    (tmp_path / "script.py").write_text("""
import os, random, torch, trainkit_estimator as kit
from accelerate.data_loader import prepare_data_loader
torch.distributed.init_process_group("gloo")
class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(40), 40))
def run(path, steps):
    ranks = {"num_processes": 2, "process_index": torch.distributed.get_rank()}
    loader = prepare_data_loader(torch.utils.data.DataLoader(Shuffled(), 4), **ranks)
    batches = kit.Checkpoint(path, {}, seed=0).steps(steps, loader)
    return [(row, random.random()) for batch in batches for row in batch.tolist()]
torch.distributed.all_gather_object(both := [0, 0], run("run.pt", 2) + run("run.pt", 5))
rows, draws = zip(*both[0], *both[1])
assert (sorted(rows), len(set(draws))) == (list(range(40)), 40)
assert run(None, 5) in both
torch.distributed.barrier()
os._exit(0)
""")
    forks.run(tmp_path / "script.py", ranks=2)
