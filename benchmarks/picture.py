"""Draws docs/progress.png: tqdm and PauseAwareTqdm on one loop, as a real terminal shows them.

The loop runs on a pseudo-terminal, in real time, for about 35 s. An emulator gives the screen.
"""

import contextlib
import fcntl
import os
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import pyte
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont
from tqdm import tqdm

from trainkit_progress import PauseAwareTqdm

STEPS = 100
STEP_SECONDS = 0.2
PAUSE_SECONDS = 15
COLUMNS = 84
LOOK = b"\x00"  # Terminals ignore it. Here it marks a moment to show.
CAPTIONS = [
    "Half way: 10 s of training are done, and 10 s are left",
    "During 15 s of validation",
    "Two steps after it",
    "At the end: 20 s of training, at 5 steps a second",
]
FONT_SIZE = 22
BACKGROUND = "#1b1f27"
CAPTION = "#e5c07b"
TEXT = "#dcdfe4"


def train():
    plain = tqdm(total=STEPS, desc="tqdm    ")
    ours = PauseAwareTqdm(total=STEPS, desc="trainkit")
    for step in range(1, STEPS + 1):
        time.sleep(STEP_SECONDS)
        plain.update()
        ours.update()
        if step == STEPS // 2:
            look()
            with ours.paused():
                time.sleep(PAUSE_SECONDS)
                look()
        if step == STEPS // 2 + 2:
            look()
    plain.close()
    ours.close()


def look():
    sys.stderr.flush()
    os.write(2, LOOK)


def screens():
    """Run `train` on a terminal, and return its lines at each `look` and at the end."""
    reader, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, COLUMNS, 0, 0))
    command = [sys.executable, "-X", "utf8", __file__, "train"]
    output = b""
    with subprocess.Popen(command, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while chunk := os.read(reader, 65536):
                output += chunk
    os.close(reader)
    if process.returncode:
        sys.exit(output.decode())
    screen = pyte.Screen(COLUMNS, 24)
    stream = pyte.ByteStream(screen)
    seen = []
    for part in output.split(LOOK):
        stream.feed(part)
        seen.append([line.rstrip() for line in screen.display if line.strip()])
    return seen


def draw(seen, path):
    rows = []
    for caption, lines in zip(CAPTIONS, seen):
        rows += [("", TEXT), (caption, CAPTION), *((line, TEXT) for line in lines)]
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans Mono"), FONT_SIZE)
    cell = round(font.getlength(" "))
    height = round(FONT_SIZE * 1.3)
    image = Image.new("RGB", (cell * (COLUMNS + 3), height * (len(rows) + 1)), BACKGROUND)
    pen = ImageDraw.Draw(image)
    for row, (text, colour) in enumerate(rows):
        print(text)
        for column, character in enumerate(text, 2):
            pen.text((cell * column, height * row), character, colour, font)
    image.quantize(32).save(path, optimize=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["train"]:
        train()
    else:
        draw(screens(), Path(__file__).parents[1] / "docs/progress.png")
