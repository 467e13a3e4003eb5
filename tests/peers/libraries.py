"""Installs a peer that needs older libraries than ours into a folder of its own."""

import subprocess
import sys
from pathlib import Path


def put_first_on_path(name, requirements):
    """Call it before numpy is imported."""
    folder = Path(sys.prefix, "peers", name)
    stamp = folder / "requirements.txt"
    if not stamp.exists() or stamp.read_text() != requirements:
        options = ["--quiet", "--disable-pip-version-check", "--upgrade", "--no-deps"]
        pip = [sys.executable, "-m", "pip", "install", *options, "--target", folder]
        subprocess.run([*pip, *requirements.split()], check=True)
        stamp.write_text(requirements)
    sys.path.insert(0, str(folder))
