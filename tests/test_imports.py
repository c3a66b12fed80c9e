"""Each folder of the library imports only those above it, and none of the app's libraries."""

import ast
import subprocess
import sys
from pathlib import Path

LIBRARY = Path(__file__).parents[1] / "lib" / "tilescope"
FOLDERS = ["spec", "plan", "kernels", "check", "sim", "layers", "run", "tune", "serving"]
BANNED = {"marimo", "plotly", "anywidget"}


def imported_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def forbidden(folder, source):
    allowed = FOLDERS[: FOLDERS.index(folder) + 1] + ["_native"] * (folder == "kernels")
    for name in imported_names(source):
        package, _, rest = name.partition(".")
        if package in BANNED or not package or (package == "tilescope" and rest.split(".")[0] not in allowed):
            yield name


def test_folders_import_only_those_above():
    found = {
        str(path.relative_to(LIBRARY)): names
        for path in LIBRARY.glob("*/**/*.py")
        if (names := list(forbidden(path.relative_to(LIBRARY).parts[0], path.read_text())))
    }
    assert found == {}


def test_the_rule_can_fail():
    source = (
        "import plotly, numpy\nfrom tilescope import run, spec\ndef late():\n  from tilescope.app import cli"
    )
    assert list(forbidden("check", source)) == ["plotly", "tilescope.run", "tilescope.app.cli"]


def test_importing_the_package_loads_no_library_of_the_app():
    script = (
        "import sys, tilescope as ts; assert 'numpy' not in sys.modules; ts.KVCache, ts.run_experiment;"
        f"sys.exit(', '.join(sys.modules.keys() & {BANNED}) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from tilescope.app.cli import main; main(['--help']); sys.exit('numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
