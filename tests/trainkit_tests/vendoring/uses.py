"""A short use of each file, for any copy of it. It imports nothing that the file may not.

Each works in the current folder, and goes on from what an earlier call stored there.
"""

import json
from pathlib import Path


def progress(kit):
    with open("train.log", "a+") as log:
        log.seek(0)
        done = int(log.read() or 0)
        options = {"bar_format": "{n}", "log_interval": 60, "file": log}
        for _ in (bar := kit.PauseAwareTqdm(range(3), initial=done, **options)):
            with bar.paused():
                pass
    return Path("train.log").read_text().split()


def metrics(kit):
    logger, saved = kit.MetricLogger(), Path("meters.json")
    if saved.exists():
        logger.load_state_dict(json.loads(saved.read_text()))
    for step in logger.log_every(range(3), verbose=3):
        with logger.paused():
            logger.update(loss=step)
    saved.write_text(json.dumps(logger.state_dict()))
    return [logger.loss.count, logger.loss.median]


def chunks(kit):
    import numpy as np

    if not Path("stack.npy").exists():
        np.save("stack.npy", np.ones((3, 2)))
    stack = np.load("stack.npy", mmap_mode="r+")
    with kit.MaskedView(stack, [0, 2], nMca=kit.chunks_in_memory((9,), "f4")) as view:
        view.readonly = False
        for _, block in view.items():
            block *= 2
    sums = kit.map_chunks(lambda block: block.sum(1), stack)
    return [sums.tolist(), [len(batch) for batch in kit.ShuffledBatches(stack, 2)]]


def estimator(kit):
    import torch

    class Net(torch.nn.Linear):
        def forward(self, past_target, future_target=None):
            guess = super().forward(past_target)
            return guess if future_target is None else (guess - future_target) ** 2

    class Estimator(kit.PTSEstimator):
        def create_transformation(self):
            return kit.Identity() + kit.SampleWindows(1, 1)

        def create_training_network(self, device):
            return Net(1, 1, bias=False)

        def create_predictor(self, transformation, trained_network, device):
            return kit.PTSPredictor(trained_network, 4, 1, None, device, transformation)

    class Count(kit.Callback):
        def on_step_end(self, state):
            steps.append(state.step)

    steps, data, is_first = [], [{"target": [1, 2, 4]}], not Path("model.pt").exists()
    options = {"seed": 0, "checkpoint_path": "run.pt", "callbacks": [Count()]}
    estimator = Estimator(kit.Trainer(2 if is_first else 3, learning_rate=0.1, **options))
    predictor = estimator.train(data, [{"target": [2, 4, 8]}])
    if is_first:
        predictor.save("model.pt")
    (forecast,) = estimator.load_predictor("model.pt").predict(data)
    return [steps[0], round(forecast.item())]


# What the first call in a folder returns, and the second.
RESULTS = {
    "progress": [["3"], ["3", "6"]],
    "metrics": [[3, 1], [6, 1]],
    "chunks": [[[4, 2, 4], [2, 1]], [[8, 2, 8], [2, 1]]],
    "estimator": [[1, 8], [101, 8]],
}
