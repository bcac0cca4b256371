import subprocess
import sys

import pytest

from fullcount.engine.user_modules import imported_files

LIBRARY = {
    "lib/rules/__init__.py": "from . import limits",
    "lib/rules/limits.py": "from .deep.units import METRE",
    "lib/rules/deep/units.py": "import json\nMETRE = 1",
    "lib/rules/unused.py": "",
    "lib/loose.py": "",
    "own/beside.py": "import numpy",
    "own/unused.py": "",
}
# Python's own account of what running the module loads.
WITNESS = """
import runpy, sys
sys.path.append(sys.argv[1] + "/own")
sys.addaudithook(lambda event, args: event == "exec" and print(args[0].co_filename))
runpy.run_path(sys.argv[1] + "/own/module.py").get("later", int)()
"""


@pytest.mark.parametrize(
    "source",
    [
        "import beside",
        "def later():\n    import beside",
        "import sys; sys.path.append({lib!r}); import rules",
        "import sys; sys.path.append({lib!r})\ndef later():\n    from rules.deep import units",
        "import importlib, site; site.addsitedir({lib!r}); importlib.import_module('lo' + 'ose')",
        "import runpy; runpy.run_path({lib!r} + '/loose.py')",
    ],
)
def test_the_files_are_those_that_python_runs(tmp_path, source):
    for name, text in {**LIBRARY, "own/module.py": source.format(lib=f"{tmp_path}/lib")}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    search_path, modules = list(sys.path), set(sys.modules)
    files = imported_files(tmp_path / "own" / "module.py")
    assert sys.path == search_path
    assert not {"rules", "loose", "beside"} & (set(sys.modules) - modules)
    ran = subprocess.check_output([sys.executable, "-c", WITNESS, tmp_path], text=True).splitlines()
    assert set(map(str, files)) == {name for name in ran if name.startswith(str(tmp_path))}
    for file, relative in files.items():
        assert file in (tmp_path / "lib" / relative, tmp_path / "own" / relative)
