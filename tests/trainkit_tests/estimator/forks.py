"""Starts real processes quickly, by forking one that has imported torch already.

As a script, this is that process. Each line of its input is a job, and it answers with the status.
"""

import faulthandler
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path


class Forks:
    """Runs a script as `python` does, or on several ranks as `torchrun` does."""

    def __init__(self, folder, environment):
        self.folder = folder
        self.server = subprocess.Popen(
            [sys.executable, __file__],
            env={**environment, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def attempt(self, script, *arguments, ranks=1):
        """Run it in its own folder. The status is that of the first rank to fail, or else 0."""
        arguments = [str(script), *map(str, arguments)]
        output = self.folder / uuid.uuid4().hex
        output.mkdir()
        print(json.dumps([arguments, ranks, str(output)]), file=self.server.stdin, flush=True)
        status = int(self.server.stdout.readline())
        printed = [(output / name).read_text("utf-8") for name in ("stdout", "stderr")]
        return subprocess.CompletedProcess(arguments, status, *printed)

    def run(self, script, *arguments, ranks=1):
        """Likewise, but it must succeed. Return its standard output."""
        done = self.attempt(script, *arguments, ranks=ranks)
        assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}"
        return done.stdout


def become(arguments, variables, output):
    """Make this fork like a new process, run the script, and exit as Python does."""
    os.setpgid(0, 0)  # So that a signal to its group reaches only it and its workers.
    signal.alarm(280)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, name in (1, "stdout"), (2, "stderr"):
        os.dup2(os.open(Path(output, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    faulthandler.enable()  # So that a crash, or a hang that the alarm ends, says where it was.
    faulthandler.register(signal.SIGALRM, chain=True)
    os.environ.update(variables)
    numpy.random.seed()
    torch.default_generator.seed()
    sys.argv = arguments
    sys.path[0] = str(Path(arguments[0]).parent)
    os.chdir(sys.path[0])
    runpy.run_path(arguments[0], run_name="__main__")
    sys.exit()


def variables_of_each(ranks):
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(ranks)}
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def wait_for(running):
    """Return the first failure's status. As under torchrun, the other ranks then get SIGTERM."""
    failure = 0
    while running:
        process, status = os.wait()
        running.remove(process)
        if status and not failure:
            failure = os.waitstatus_to_exitcode(status)
            for other in running:
                os.kill(other, signal.SIGTERM)
    return failure


def serve():
    for line in iter(sys.stdin.readline, ""):
        arguments, ranks, output = json.loads(line)
        running = []
        for variables in variables_of_each(ranks):
            process = os.fork()
            if process == 0:
                become(arguments, variables, output)
            running.append(process)
        print(wait_for(running), flush=True)


if __name__ == "__main__":
    import numpy
    import pytest  # noqa: F401  The scripts' helpers import it.
    import torch
    import torch._dynamo  # An optimiser imports it, which takes seconds.

    gc.freeze()  # Else each fork goes through all of torch's objects as it exits.
    serve()
