"""Finds the folders that ship beside the code."""

from pathlib import Path


def shipped(name: str) -> Path:
    """Beside this package in an installed wheel; at the top of a checkout."""
    here = Path(__file__).resolve()
    installed = here.parents[1] / name
    return installed if installed.is_dir() else here.parents[3] / name
