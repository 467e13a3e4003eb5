"""What an iteration of PauseAwareTqdm costs beside one of tqdm, with default settings."""

import io

import tqdm
import tqdm.auto
from measure import race, report

from trainkit_progress import PauseAwareTqdm

ITEMS = 5_000_000


def iterate(bar):
    for _ in bar:
        pass


def update(bar):
    for _ in range(ITEMS):
        bar.update()


def contender(cls, loop, pause=False):
    def run():
        with cls(range(ITEMS), file=io.StringIO()) as bar:
            if pause:
                with bar.paused():
                    pass
            loop(bar)

    return run


def main():
    for title, loop in ("for item in bar", iterate), ("bar.update()", update):
        contenders = {
            "tqdm.tqdm": contender(tqdm.tqdm, loop),
            "tqdm.auto.tqdm": contender(tqdm.auto.tqdm, loop),
            "trainkit": contender(PauseAwareTqdm, loop),
            "trainkit, after a pause": contender(PauseAwareTqdm, loop, pause=True),
        }
        report(title, race(contenders, rounds=11), ITEMS, "at most 1.25 times tqdm.tqdm")


if __name__ == "__main__":
    main()
