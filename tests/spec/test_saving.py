import ast
import os
from pathlib import Path

import pytest

from tilescope.spec.errors import InputError
from tilescope.spec.saving import save_text

ROOT = Path(__file__).parents[2]
WRITERS = {"write_text", "write_bytes", "savez", "savez_compressed", "save_file", "tofile", "write_html"}


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "full"), InputError)]
)
def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch, failure, raised):
    def fail(_):
        raise failure

    save_text(path := tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        save_text(path, "new")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_save_keeps_a_symbolic_link_and_the_permissions(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    save_text(link, "new")
    assert link.is_symlink() and real.read_text() == "new" and real.stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        save_text(pipe, "through")
        assert reader.read() == "through" and pipe.is_fifo()


def test_no_command_or_export_writes_a_file_by_itself():
    exporters = [
        *ROOT.glob("app/**/commands/*.py"),
        *ROOT.glob("lib/**/spec/*.py"),
        *ROOT.glob("lib/**/export.py"),
    ]
    writing = {
        path.name
        for path in exporters
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in WRITERS
    }
    assert writing == {"saving.py"}
