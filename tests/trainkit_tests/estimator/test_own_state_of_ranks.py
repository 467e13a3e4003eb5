"""Each rank gets back its own state, and what is equal on all is stored once."""

import torch
from torch import nn

from .restarts import Script


def test_an_average_that_each_rank_starts_otherwise_is_trained_and_resumed(forks, path):
    source = """
        def train(path, steps):
            torch.manual_seed(RANK)
            average = nn.Linear(2, 2)
            for step in Checkpoint(path, {"average": average}, seed=0).steps(steps):
                average.weight.detach().lerp_(torch.full((2, 2), float(step)), 0.1)
            return average.weight.tolist()

        train("run.pt", 2)
        report([train("run.pt", 4), train(None, 4)])
    """
    first, second = Script(forks, path, source).reports(ranks=2)
    assert first[0] == first[1] != second[0] == second[1]


def test_weights_that_each_rank_trains_alone_are_refused(forks, path):
    source = """
        torch.manual_seed(0)
        net = nn.Linear(2, 2)  # DDP was forgotten.
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        try:
            for _ in Checkpoint("run.pt", {"net": net, "optimizer": optimizer}).steps(2):
                net(torch.ones(2) + RANK).sum().backward()
                optimizer.step()
        except ValueError as error:
            report("wrap the network in DDP" in str(error))
    """
    assert Script(forks, path, source).reports(ranks=2) == [True, True]
    assert not path.exists()


def test_each_rank_gets_back_its_optimizers_state_which_another_world_size_refuses(forks, path):
    source = """
        def train(path, steps):
            weight = nn.Parameter(torch.zeros(1))
            optimizer = torch.optim.Optimizer([weight], {})
            counts = {"tokens": 0}
            for step in Checkpoint(path, {"optimizer": optimizer, "counts": counts}).steps(steps):
                state = optimizer.state[weight]  # Of this rank's share, as in a sharded optimizer.
                state["momentum"] = 0.5 * state.get("momentum", torch.zeros(1)) + RANK
                counts["tokens"] += RANK
            return optimizer.state[weight]["momentum"].item(), counts["tokens"]

        if RANKS == 2:
            train("run.pt", 2)
        report(train("run.pt", 4 if RANKS == 2 else 6))
    """
    script = Script(forks, path, source)
    assert script.reports(ranks=2) == [[0, 0], [1.875, 4]]
    error = script.start().stderr.splitlines()[-1]
    assert (error.startswith("ValueError"), "'optimizer'" in error) == (True, True), error


def test_each_rank_gets_back_its_buffers_and_equal_weights_are_stored_once(forks, path):
    source = """
        def train(path, steps):
            torch.manual_seed(0)
            net = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(500, 500))
            checkpoint = Checkpoint(path, {"net": net})
            at_start = net[0].running_mean.item()
            for step in checkpoint.steps(steps):
                net[0](torch.tensor([[0.0], [step + 9.0 * RANK]]))
            return at_start, net[0].running_mean.item()

        if RANKS == 2:
            train("run.pt", 2)
            report([train("run.pt", 4)[1], train(None, 4)[1]])
        else:
            report(train("run.pt", 5)[0])
    """
    script = Script(forks, path, source)
    first, second = script.reports(ranks=2)
    assert first[0] == first[1] != second[0] == second[1]
    assert path.stat().st_size < 1.1 * 4 * 500 * 500
    net = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(500, 500))
    net.load_state_dict(torch.load(path, weights_only=True)["shared"]["net"])
    assert net[0].running_mean.item() == first[0]  # A plain load gets rank 0's.
    assert script.report() == first[0]  # So does another world size.
