"""Installs as a user would: outside the checkout, and without its lock file."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.deploy import support
from tests.deploy.support import ROOT, UV, call

pytestmark = pytest.mark.services


def python_for(installer):
    if installer == "uv" or sys.version_info[:2] != (3, 11):
        return sys.executable
    # pip honours TFX 1.16's claim that it needs a Python below 3.11.
    variables = {**support.without_our_packages(), "PYENV_VERSION": "3.10"}
    command = [UV, "python", "find", "--system", "3.10"]
    found = subprocess.run(command, env=variables, capture_output=True, text=True).stdout.strip()
    return found or pytest.skip("pip needs Python 3.10 for this TFX, and there is none.")


@pytest.fixture(scope="module", params=["uv", "pip"])
def environment(request):
    """Its `bin` folder and its pip command. Dependencies stay until the lock file changes."""
    folder = (ROOT / ".deploy").resolve() / f"installed-by-{request.param}"
    lock, stamp = (ROOT / "requirements.lock").read_text(), folder / "seen.lock"
    if not stamp.exists() or stamp.read_text() != lock:
        call(python_for(request.param), "-m", "venv", "--clear", folder)
        stamp.write_text(lock)
    python = folder / "bin" / "python"
    if request.param == "uv":
        return python.parent, lambda verb, *args: [UV, "pip", verb, "--python", python, *args]
    call(python, "-m", "pip", "install", "--upgrade", "pip")
    return python.parent, lambda verb, *args: [python, "-m", "pip", verb, *args]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(UV, "build", "--out-dir", folder, ROOT)  # From the source archive, which tests that too.
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_writes_a_config_and_runs_it(environment, route, wheel, tmp_path):
    folder, pip = environment
    outside = {
        "cwd": tmp_path,
        "env": support.without_our_packages() | {"UV_COMPILE_BYTECODE": "1"},
    }
    call(*pip("uninstall", "-y", "fullcount"), **outside)
    call(*pip("install", wheel if route == "wheel" else f"git+{ROOT.as_uri()}"), **outside)
    where = call(folder / "python", "-c", "import fullcount; print(fullcount.__file__)", **outside)
    assert where.stdout.startswith(str(folder.parent))
    shutil.copy(support.SAMPLE, tmp_path / "flights.csv")
    call(folder / "fullcount", "init", "flights.csv", "--label=origin", "--dir=job", **outside)
    done = call(folder / "fullcount", "run", "job/pipeline.yaml", "--json", **outside)
    summary = json.loads(done.stdout)
    assert summary["status"] == "complete"
    assert summary["components"]["Trainer"]["rows_out"] == support.trainer_counts()[0]
