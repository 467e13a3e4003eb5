"""A save comes only between two updates, at an epoch's end, or where the script asks for it."""

import pytest
import torch
from torch import nn

from trainkit_estimator import Checkpoint

from .models import quiet
from .restarts import TERMINATED, Killed, Script, resumed_and_whole, saved_step, update

# ---- An epoch's last batch -----------------------------------------------------------------------


def test_sigterm_in_an_epochs_last_batch_leaves_no_empty_epoch(forks, path):
    source = """
        checkpoint, sizes = Checkpoint("run.pt", {}, seed=0), []
        for epoch in checkpoint.epochs(3):
            sizes.append(0)
            for _ in checkpoint.batches(DataLoader(range(16), 4)):
                sizes[-1] += 1
                if checkpoint.step == 8:
                    terminate()
        report(sizes)
    """
    script = Script(forks, path, source)
    status = script.start().returncode
    assert (saved_step(path), script.report(), status) == (8, [4], TERMINATED)


@pytest.mark.parametrize("steps", [None, 3])
def test_a_periodic_save_waits_for_the_epochs_end_only_at_the_last_batch(steps, path):
    checkpoint, loader, found = Checkpoint(path, {}, every=1), [7, 8, 9], []
    for _ in checkpoint.epochs(2):
        found += [saved_step(path) for _ in checkpoint.batches(loader, steps=steps)]
        found.append(saved_step(path))
    assert found == [None, 1, 2, 2, 3, 4, 5, 5]


# ---- Validation ----------------------------------------------------------------------------------


def test_a_failed_validation_loses_no_step_and_saves_no_weights_that_it_swapped_in(path):
    def train(path, stop):
        weight, average = nn.Parameter(torch.zeros(1)), torch.zeros(1)
        optimizer = torch.optim.SGD([weight], 0.02)
        checkpoint = Checkpoint(path, {"optimizer": optimizer, "average": average})
        starts.append(checkpoint.step)
        for epoch in checkpoint.epochs(3):
            for _ in checkpoint.batches(range(6)):
                update(optimizer, (weight - 3).square().sum())
                average.lerp_(weight.detach(), 0.1)
            with checkpoint.validation([1]), torch.no_grad():
                live = weight.clone()
                weight.copy_(average)
                if epoch == stop:
                    raise Killed
                weight.copy_(live)
        return weight.item()

    starts = []
    resumed, whole = resumed_and_whole(train, path, stop=2)
    assert (resumed, starts) == (whole, [0, 12, 0])


def test_sigterm_in_validation_ends_it_at_once_and_the_block_counts_once(forks, path):
    source = """
        totals = []
        checkpoint = Checkpoint("run.pt", {"totals": totals})
        for epoch in checkpoint.epochs(3):
            list(checkpoint.batches(range(2)))
            with checkpoint.validation([1, 2, 3]) as batches:
                total = 0
                for batch in batches:
                    total += batch
                    if (CASE, epoch) == ("preempted", 2):
                        terminate()
                totals.append(total)
                print("validated", epoch, flush=True)
        report(totals)
    """
    script = Script(forks, path, source)
    first = script.start("preempted")
    assert script.report() == [6, 6, 6]
    assert (first.returncode, first.stdout) == (TERMINATED, "validated 1\n")


def test_a_second_validation_block_does_not_save_what_the_first_changed(path):
    def train(path, stop):
        scores = []
        checkpoint = Checkpoint(path, {"scores": scores})
        for epoch in checkpoint.epochs(2):
            list(checkpoint.batches(range(2)))
            for held_out in 1, 2:
                with checkpoint.validation([held_out]) as batches:
                    if (epoch, held_out) == stop:
                        raise Killed
                    scores.append(sum(batches))
        return scores

    assert resumed_and_whole(train, path, stop=(2, 2)) == ([1, 2, 1, 2], [1, 2, 1, 2])


@pytest.mark.parametrize("group", [None, 2], ids=["single batches", "a short last group"])
@pytest.mark.parametrize("stop", ["in validation", "after the save"])
def test_code_between_the_batches_and_a_later_save_counts_once(stop, group, path):
    def train(path, stop):
        counts = {"before validation": 0, "before the save": 0}
        checkpoint = Checkpoint(path, {"counts": counts}, every=1)
        for epoch in checkpoint.epochs(3):
            list(checkpoint.batches(range(3), group=group))
            counts["before validation"] += 1  # Such as a scheduler's step.
            with checkpoint.validation([1]):
                if (epoch, stop) == (2, "in validation"):
                    raise Killed
            counts["before the save"] += 1
            checkpoint.save()
            if (epoch, stop) == (2, "after the save"):
                raise Killed
        return list(counts.values())

    assert resumed_and_whole(train, path, stop) == ([3, 3], [3, 3])


def test_a_trainer_stopped_in_validation_does_not_count_its_batches_twice(path):
    def train(path, stop):
        def compute_loss(net, batch):
            if not net.training:
                net.validated += 1
                if net.validated.item() == stop:
                    raise Killed
            return net(batch).square().mean()

        net, data = nn.Linear(1, 1), [torch.ones(2, 1)] * 4
        net.register_buffer("validated", torch.zeros(()))
        quiet(compute_loss=compute_loss, monitor=None, checkpoint_path=path).fit(net, data, data)
        return net.validated.item()

    assert resumed_and_whole(train, path, stop=3) == (8, 8)


@pytest.mark.parametrize(("case", "ending"), [("error", "a broken sample"), ("sigterm", "143")])
def test_a_rank_that_leaves_a_validation_with_collectives_hangs_no_other(case, ending, forks, path):
    source = """
        checkpoint = Checkpoint("run.pt", {})
        try:
            for epoch in checkpoint.epochs(2):
                list(checkpoint.batches(range(3)))
                with checkpoint.validation(range(4)) as batches:
                    for batch in batches:
                        if (RANK, batch, CASE) == (1, 1, "error"):
                            raise ValueError("a broken sample")
                        if (RANK, batch, CASE) == (1, 1, "sigterm"):
                            terminate()
                        distributed.broadcast(torch.zeros(9), 1)
        except BaseException as error:
            report(str(error))
            raise
    """
    script = Script(forks, path, source)
    assert "most recent call first" not in script.start(case, ranks=2).stderr  # The alarm's.
    assert (script.reported(rank=1), saved_step(path)) == (ending, 3)


# ---- Gradients that wait for their optimizer -----------------------------------------------------


def test_a_replayed_step_that_leaves_its_gradients_set_is_saved(path):
    weight = nn.Parameter(torch.zeros(1))
    optimizer, found = torch.optim.SGD([weight], 0.1), []
    for step in Checkpoint(path, {"optimizer": optimizer}, every=2).steps(7):
        if step == 1:  # The capture.
            update(optimizer, weight.sum())
        else:  # A CUDA graph calls no hook, and Python sees no change to the gradient.
            weight.detach().sub_(0.1 * weight.grad)
        found.append(saved_step(path))
    assert found == [None, None, 2, 2, 4, 4, 6]


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_save_waits_for_a_second_optimizer_that_accumulates(set_to_none, path):
    def train(path, stop):
        fast, slow = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        each, third = torch.optim.SGD([fast], 0.1), torch.optim.SGD([slow], 0.1)
        for step in Checkpoint(path, {"each": each, "third": third}, every=1).steps(9):
            if step == stop:
                raise Killed
            (fast * slow).square().sum().backward()
            for optimizer in [each] if step % 3 else [each, third]:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
        return fast.item(), slow.item()

    resumed, whole = resumed_and_whole(train, path, stop=6)
    assert resumed == whole


def test_a_save_does_not_wait_for_the_gradients_that_a_gan_leaves_in_its_critic(path):
    generator, critic = nn.Linear(1, 1), nn.Linear(1, 1)
    making, judging = (torch.optim.SGD(net.parameters(), 0.1) for net in (generator, critic))
    found = []
    for _ in Checkpoint(path, {"making": making, "judging": judging}, every=1).steps(3):
        update(judging, critic(generator(torch.ones(1)).detach()).sum())
        update(making, -critic(generator(torch.ones(1))).sum())
        found.append(saved_step(path))
    assert found == [None, 1, 2]


def test_optimizers_that_take_turns_and_are_never_both_clean_are_saved_too(path):
    net = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    optimizers = [torch.optim.SGD(layer.parameters(), 0.001) for layer in net]
    for step in Checkpoint(path, dict(zip("ab", optimizers)), every=10).steps(301):
        if step == 301:
            break
        update(optimizers[step % 2], net(torch.ones(1)).sum())
    assert saved_step(path) > 150
