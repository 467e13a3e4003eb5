"""Training runs for `test_sigterm.py`. Usage: signalled.py FOLDER CASE, which is JSON."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).parents[2]))
from trainkit_tests.estimator.loops import Noisy
from trainkit_tests.estimator.models import Hooks, full_disk, new_net, quiet
from trainkit_tests.estimator.programs import Prefetching

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def run(folder, when=None, whom="main", workers=0, persistent=False, wrapped=False, **options):
    """Train for 3 epochs of 5 steps, and send SIGTERM at `when` to `whom`."""

    def send():
        children = multiprocessing.active_children()
        if whom == "group":
            os.killpg(0, signal.SIGTERM)
            while any(child.exitcode is None for child in children):
                time.sleep(0.01)
        elif RANK == RANKS - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    class Training(Noisy):
        def __getitem__(self, row):
            if when == "fetch" and row == 12:  # In a worker, which the loop is then waiting for.
                while not (folder / "step 3").exists():
                    time.sleep(0.01)
                time.sleep(0.2)
                os.killpg(0, signal.SIGTERM)
            return super().__getitem__(row)

    class Validation(DataLoader):
        def __iter__(self):
            for place, batch in enumerate(super().__iter__()):
                if when == "validation" and len(trainer.history) == 1 and place == 1:
                    send()
                note(f"validation {place}")
                yield batch

    def note(event):
        with (folder / f"events {RANK}").open("a") as file:
            print(event, file=file)

    def on_step(state):
        note(state.step)
        (folder / f"step {state.step}").touch()
        if when == state.step:
            send()

    def on_epoch(state):
        if when == "epoch" and state.epoch == 2:
            send()

    folder.mkdir(exist_ok=True)
    hooks = [Hooks(on_step, on_epoch)]
    options.setdefault("epochs", 3)
    trainer = quiet(callbacks=hooks, checkpoint_path=folder / "run.pt", **options)
    loading = {"num_workers": workers, "persistent_workers": persistent}
    loading["multiprocessing_context"] = "fork" if workers else None  # For the local classes.
    net = new_net(dropout=0.3)
    validation = Validation([(x, x[:1]) for x in Noisy().x], 4, **loading)
    training = DataLoader(Training(), 4, **loading)
    trainer(net, None, Prefetching(training) if wrapped else training, validation)
    weights = [weight.tolist() for weight in net.parameters()]
    (folder / f"result {RANK}").write_text(json.dumps([trainer.history, weights]))


if __name__ == "__main__":
    case = json.loads(sys.argv[2])
    # There is room for the probe before the first step, and not for a save.
    with full_disk(3000) if case.pop("full_disk", False) else contextlib.nullcontext():
        run(Path(sys.argv[1]), **case)
