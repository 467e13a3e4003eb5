"""A resumed pass has each sample once, whatever its sampler keeps or shares out."""

import contextlib
import random

import pytest
import torch
from torch.utils.data import DataLoader

from trainkit_estimator import Checkpoint

from .restarts import Killed, Script, resumed_and_whole

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:'set_vital' is deprecated")


class ShuffledInPlace:
    def __init__(self):
        self.batches = [[row, row + 1] for row in range(0, 12, 2)]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


class CountingItsPasses(ShuffledInPlace):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(self.batches, len(self)))


def noting_batches(new_loader, *, in_each_epoch=False):
    """Return a function for `resumed_and_whole`, which gives each batch and the loop's draw."""

    def train(path, stop):
        seen, loader = [], new_loader()
        checkpoint = Checkpoint(path, {"seen": seen}, seed=0, every=1)
        for _ in checkpoint.epochs(3):
            for batch in checkpoint.batches(new_loader() if in_each_epoch else loader):
                if checkpoint.step == stop:
                    raise Killed
                seen.append([batch.tolist(), torch.rand(()).item()])
        return seen

    return train


def prepared(workers=0, **options):
    loaders = pytest.importorskip("accelerate.data_loader")
    loader = DataLoader(torch.arange(8), 2, num_workers=workers)
    return loaders.prepare_data_loader(loader, **options)


@pytest.mark.parametrize("in_each_epoch", [False, True], ids=["built once", "built in each epoch"])
@pytest.mark.parametrize("sampler", [ShuffledInPlace, CountingItsPasses])
def test_a_sampler_that_changes_with_each_pass_resumes_in_its_order(sampler, in_each_epoch, path):
    def new_loader():
        return DataLoader(range(12), batch_sampler=sampler())

    train = noting_batches(new_loader, in_each_epoch=in_each_epoch)
    resumed, whole = resumed_and_whole(train, path, stop=16)
    assert resumed == whole


def test_ranks_draw_an_order_alike_if_they_share_it_out_and_else_their_own(forks, path):
    source = """
        class Shared(torch.utils.data.DistributedSampler):  # As Fabric wraps a sampler.
            def __iter__(self):
                return iter(torch.randperm(40)[RANK::RANKS].tolist())

        def one_pass(loader):
            steps = Checkpoint(None, {}, seed=0).steps(len(loader), loader)
            return [[row, random.random()] for batch in steps for row in batch.tolist()]

        shared = one_pass(DataLoader(range(40), 4, sampler=Shared(range(40))))
        report([shared, one_pass(DataLoader(range(40), 4, shuffle=True))])
    """
    (share, plain), (other_share, other_plain) = Script(forks, path, source).reports(ranks=2)
    assert sorted(row for row, _ in share + other_share) == list(range(40))
    assert len({draw for _, draw in share + other_share}) == 40
    assert [row for row, _ in plain] != [row for row, _ in other_plain]


def test_accelerate_shares_out_the_order_of_a_sampler_of_ones_own(forks, path):
    source = """
        from accelerate.data_loader import prepare_data_loader

        class Shuffled:
            def __len__(self):
                return 40

            def __iter__(self):
                return iter(random.sample(range(40), 40))

        loader = DataLoader(range(40), 4, sampler=Shuffled())
        loader = prepare_data_loader(loader, num_processes=RANKS, process_index=RANK)
        batches = Checkpoint(None, {}, seed=0).steps(5, loader)
        report([row for batch in batches for row in batch.tolist()])
    """
    pytest.importorskip("accelerate")
    first, second = Script(forks, path, source).reports(ranks=2)
    assert sorted(first + second) == list(range(40))


def test_accelerates_loader_with_workers_resumes_at_an_epochs_last_batch(path):
    resumed, whole = resumed_and_whole(noting_batches(lambda: prepared(workers=1)), path, stop=4)
    assert resumed == whole


@pytest.mark.parametrize("validates", [False, True])
def test_accelerates_stateful_loader_resumes_after_an_epochs_last_batch(validates, path):
    def train(path, stop):
        seen, loader = [], prepared(use_stateful_dataloader=True)
        checkpoint = Checkpoint(path, {"seen": seen}, seed=0, every=1)
        for epoch in checkpoint.epochs(2):
            for batch in checkpoint.batches(loader):
                seen.append([epoch, batch.tolist()])
            with checkpoint.validation([1]) if validates else contextlib.nullcontext():
                if epoch == stop:
                    raise Killed
        return seen

    pytest.importorskip("torchdata")
    resumed, whole = resumed_and_whole(train, path, stop=1)
    assert resumed == whole


def test_a_group_keeps_tensors_that_the_loader_refills_and_copies_none_from_a_list():
    tensor = torch.zeros(())
    refilling = (tensor.fill_(number) for number in range(9))
    groups = Checkpoint(None, {}).steps(4, refilling, group=2)
    assert [[batch.item() for batch in group] for group in groups] == [[0, 1], [2, 3]]
    listed = [torch.zeros(1), torch.ones(1)]
    (group,) = Checkpoint(None, {}).steps(2, listed, group=2)
    assert list(map(id, group)) == list(map(id, listed))
