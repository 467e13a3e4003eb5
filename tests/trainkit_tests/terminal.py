"""Runs a script on a pseudo-terminal, and reads the screen through an emulator."""

import contextlib
import os
import struct
import subprocess
import sys

import pytest

from . import child_environment

_MARK = b"\x00"
_PRELUDE = """
import os, sys, time, tqdm.std
now = 1000.0
tqdm.std.time = time.perf_counter = lambda: now
def wait(seconds):
    global now
    now += seconds
def look():
    sys.stdout.flush()
    sys.stderr.flush()
    os.write(2, b"\\x00")
"""


def raw_output(script, columns):
    """Return the bytes that the terminal gets. In the script, `wait(s)` moves the clock."""
    fcntl, termios = pytest.importorskip("fcntl"), pytest.importorskip("termios")
    master, slave = os.openpty()
    fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    command = [sys.executable, "-c", _PRELUDE + script]
    with subprocess.Popen(command, stdout=slave, stderr=slave, env=child_environment()) as process:
        os.close(slave)
        output = b""
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while chunk := os.read(master, 65536):
                output += chunk
    os.close(master)
    assert process.returncode == 0, output.decode()
    return output


def screens(script, columns=80):
    """Return the screen's lines at each `look()` in the script, and at the end."""
    pyte = pytest.importorskip("pyte")
    screen = pyte.Screen(columns, 24)
    stream, seen = pyte.ByteStream(screen), []
    for part in raw_output(script, columns).split(_MARK):
        stream.feed(part)
        seen.append([line.rstrip() for line in screen.display if line.strip()])
    return seen
