import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import peers

sys.path.append(str(peers.FOLDER))
os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which transformers may do first
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _missing(reason):
    """A newcomer sees a skip with its reason. In CI nothing may be missing."""
    if os.environ.get("TILESCOPE_REQUIRE_ALL"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("TILESCOPE_REFERENCE_DATA")
    if not folder:
        _missing("set TILESCOPE_REFERENCE_DATA to the folder of public configs and timings")
    return Path(folder)


@pytest.fixture(scope="session")
def need_module():
    def need(name):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError:
            _missing(f"needs the {name} package; docs/development.md says how to install it")

    return need


@pytest.fixture(scope="session")
def need_program():
    def need(*names):
        found = next(filter(None, map(shutil.which, names)), None)
        return found or _missing(f"needs {names[0]} on the PATH; see docs/development.md")

    return need


@pytest.fixture(scope="session")
def real_checkpoint(need_module):
    """SmolLM2-135M-Instruct, 270 MB, which the Hub's client keeps after its first download."""
    from tilescope.serving.checkpoint import open_checkpoint

    need_module("tokenizers")
    try:
        return open_checkpoint()
    except ValueError as error:
        _missing(str(error))
