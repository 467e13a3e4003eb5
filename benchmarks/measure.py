"""What the benchmarks share: taking turns at timing, and printing a table of ratios."""

import gc
import statistics
import subprocess
import sys
import time


def race(contenders, rounds=15):
    """Return each contender's time in each round. They take turns, so drift hits all alike.

    A contender is a function. If it returns a float, that is its time, in place of the call's.
    """
    times = {name: [] for name in contenders}
    for round_ in range(rounds + 1):
        for name in list(contenders)[:: -1 if round_ % 2 else 1]:
            gc.collect()
            start = time.perf_counter()
            own = contenders[name]()
            if round_:  # The first round warms up.
                times[name].append(own if isinstance(own, float) else time.perf_counter() - start)
    return times


def report(title, times, items, goal, unit="µs"):
    """Print the median time for an item, and the median of each round's ratio to the first row."""
    print(f"\n{title}\n  goal: {goal}")
    reference = next(iter(times.values()))
    for name, own in times.items():
        ratio = statistics.median(a / b for a, b in zip(own, reference))
        each = statistics.median(own) / items * {"s": 1, "µs": 1e6}[unit]
        print(f"  {name:<40}{each:>12.3f} {unit:<2}{ratio:>10.2f}x", flush=True)


def peak_megabytes(script, *arguments):
    """Return the peak resident memory of `script`, which ends by calling `print_peak`."""
    command = [sys.executable, script, *map(str, arguments)]
    return float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])


def print_peak():
    if sys.platform == "linux":  # There `ru_maxrss` starts from the parent's peak.
        with open("/proc/self/status") as status:
            print(next(int(line.split()[1]) for line in status if "VmHWM" in line) / 2**10)
    else:
        import resource

        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
