"""Installs the libraries that we test and race against, apart from the project, and prints their folder.

They stay out of the lock file because torch can be a download of several gigabytes.
"""

import subprocess
import sys
import venv
from pathlib import Path

HOME = Path(__file__).parents[1] / ".venv-peers"
FOLDER = HOME / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"
PACKAGES = {
    "torch": ["torch==2.13.0"],
    "transformers": ["transformers==5.27.*"],
    "triton": ["triton"],
    "onnxruntime": ["onnxruntime"],
    "openvino": ["--no-deps", "openvino"],  # its only other dependency is telemetry
}


def install(*names):
    """Returns the folder to append to sys.path."""
    if not FOLDER.exists():
        venv.create(HOME, with_pip=True, clear=True, symlinks=True)
    for name in names:
        if not (FOLDER / name).exists():
            command = [HOME / "bin" / "python", "-m", "pip", "install", "--quiet", *PACKAGES[name]]
            subprocess.run(command, check=True, stdout=sys.stderr)
    return FOLDER


if __name__ == "__main__":
    print(install(*sys.argv[1:]))
