"""The program as a shell meets it: Ctrl-C, and a reader that closes the pipe."""

import os
import select
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from servers import TILESCOPE

PATIENCE = 60  # seconds; the work that is interrupted here would never end


@contextmanager
def started(command, **options):
    """As a job in the foreground of a terminal."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes | options,
    ) as child:  # fmt: skip
        try:
            yield child
        finally:
            child.kill()


def press_ctrl_c(child):
    os.killpg(child.pid, signal.SIGINT)
    return child.communicate(timeout=PATIENCE)[1], child.returncode


def stalled_in(target, stall, arguments):
    """The program, with the function `target` replaced by a statement that says "ready" and never ends."""
    module = target.rpartition(".")[0]
    script = (
        f"import hashlib, sys, time, {module}\n"
        "def ready(): print('ready', flush=True)\n"
        "class Slow:\n  def __del__(self): ready(); time.sleep(1000)\n"
        f"def stall(*_, **__):\n  {stall}\n"
        f"{target} = stall\n"
        "from tilescope.app.cli import main; sys.exit(main())"
    )
    return [sys.executable, "-c", script, *shlex.split(arguments)]


STALLS = {
    "python": "ready(); time.sleep(1000)",
    "c": "ready(); hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)",
    "destructor": "Slow(); time.sleep(1000)",
    "another error": "try: ready(); time.sleep(1000)\n  except KeyboardInterrupt: raise ImportError",
}


@pytest.mark.parametrize("where", STALLS)
def test_ctrl_c_is_quiet_wherever_it_lands(where):
    with started(stalled_in("tilescope.spec.models.load_model", STALLS[where], "model gpt2")) as child:
        assert child.stdout.readline() == "ready\n"
        assert press_ctrl_c(child) == ("", 130)


def test_ctrl_c_during_a_save_leaves_the_old_file_and_no_draft(tmp_path):
    (old := tmp_path / "run.toml").write_text("the old one")
    with started(stalled_in("os.fsync", STALLS["python"], f"run --machine h100 --save {old}")) as child:
        assert child.stdout.readline() == "ready\n"
        assert press_ctrl_c(child) == ("", 130)
    assert old.read_text() == "the old one" and list(tmp_path.iterdir()) == [old]


def test_ctrl_c_leaves_neither_a_worker_nor_the_users_kernel(tmp_path):
    os.mkfifo(pipe := tmp_path / "alive")
    (kernel := tmp_path / "kernel.sh").write_text(f"exec 3>{pipe}; echo ready >&3; exec sleep 100")
    flags = f"tune --m 64 --machine h100 --command 'sh {kernel}' --store {tmp_path}/store.sqlite"
    with started([*TILESCOPE, *shlex.split(flags)]) as child, pipe.open() as alive:
        assert alive.readline() == "ready\n"
        message, status = press_ctrl_c(child)  # a worker holds stderr open for as long as it lives
        assert status == 130 and message.count("\n") == 1
        assert select.select([alive], [], [], PATIENCE)[0] and alive.read() == ""


@pytest.mark.parametrize("arguments", ["model gpt2", "--help", "predict table.csv --machine h100"])
def test_a_closed_pipe_is_quiet(tmp_path, arguments):
    (tmp_path / "table.csv").write_text("m,n,k\n8,64,64\n")
    reader, writer = os.pipe()
    os.close(reader)
    with started([*TILESCOPE, *arguments.split()], stdout=writer, cwd=tmp_path) as child:
        os.close(writer)
        assert child.communicate(timeout=PATIENCE)[1] == ""
        assert child.returncode != 0
