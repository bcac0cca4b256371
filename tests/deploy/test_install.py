"""Installs as a user would: outside the checkout, and without its lock files."""

import json
import shutil
import subprocess

import pytest

from tests.deploy import support
from tests.deploy.support import ROOT, UV, call

pytestmark = pytest.mark.services
MOST_BYTES = 1100 * 10**6


def find_python(version):
    variables = {**support.without_our_packages(), "PYENV_VERSION": version}
    command = [UV, "python", "find", "--system", version]
    path = subprocess.run(command, env=variables, capture_output=True, text=True).stdout.strip()
    return path or pytest.skip(f"There is no Python {version}.")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(UV, "build", "--out-dir", folder, ROOT)  # From the source archive, which tests that too.
    return {"wheel": next(folder.glob("*.whl")).as_uri(), "git": f"git+{ROOT.as_uri()}"}


@pytest.fixture
def user(tmp_path):
    """Runs a program of a virtual environment in `tmp_path`, and gives what it printed."""

    def run(program, *arguments, **variables):
        environment = support.without_our_packages() | variables
        program = tmp_path / "venv" / "bin" / program
        return call(program, *arguments, cwd=tmp_path, env=environment).stdout

    yield run
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


def versions(user):
    return {
        p["name"].lower(): p["version"] for p in json.loads(user("pip", "list", "--format=json"))
    }


@pytest.mark.parametrize(
    ("python", "route"), [("3.10", "git"), ("3.11", "wheel"), ("3.12", "wheel"), ("3.13", "git")]
)
def test_pip_installs_the_core_beside_the_newest_libraries(python, route, sources, user, tmp_path):
    call(find_python(python), "-m", "venv", tmp_path / "venv")
    user("pip", "install", "pandas", "pyarrow", "numba")  # With the newest NumPy that Numba takes.
    before = versions(user)
    user("pip", "install", sources[route], CC="false", CXX="false")
    assert before.items() <= (after := versions(user)).items()
    assert not after.keys() & {"tensorflow", "tfx", "apache-beam", "ml-metadata", "polars"}
    assert sum(path.lstat().st_size for path in (tmp_path / "venv").rglob("*")) < MOST_BYTES

    user("pip", "uninstall", "--yes", "pandas")
    shutil.copy(support.SAMPLE, tmp_path / "flights.csv")
    user("fullcount", "init", "flights.csv", "--label=origin", "--dir=job")
    summary = json.loads(user("fullcount", "run", "job/pipeline.yaml", "--json"))
    assert summary["components"]["Trainer"]["rows_out"] == support.trainer_counts()[0]
    printed = user("fullcount", "predict", "job/pipeline.yaml", "flights.csv", "--to=scores.csv")
    assert f"Wrote {support.trainer_counts()[0]:,} predictions" in printed


# pip honours TFX 1.16's claim that it needs a Python below 3.11.
@pytest.mark.parametrize(("installer", "python"), [("pip", "3.10"), ("uv", "3.11")])
def test_the_tfx_extra_runs_a_module_file(installer, python, sources, user, tmp_path):
    call(find_python(python), "-m", "venv", tmp_path / "venv")
    user("pip", "install", "--upgrade", installer)
    install = ["install"] if installer == "pip" else ["pip", "install", "--python=venv"]
    user(installer, *install, f"fullcount[tfx] @ {sources['wheel']}")
    config = support.flights_config(tmp_path / "job")
    trainer = json.loads(user("fullcount", "run", config, "--json"))["components"]["Trainer"]
    assert (trainer["rows_in"], trainer["rows_out"]) == support.trainer_counts()
    assert (tmp_path / "job" / "out" / "metadata.sqlite").exists()


@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "aarch64-manylinux_2_28"])
@pytest.mark.parametrize("python", ["3.10", "3.13"])
def test_the_core_resolves_to_wheels_on_other_platforms(platform, python):
    flags = [f"--python-platform={platform}", f"--python-version={python}", "--only-binary=:all:"]
    assert "numba==" in call(UV, "pip", "compile", *flags, ROOT / "pyproject.toml").stdout
