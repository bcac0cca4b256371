"""Jobs that run from and to a store, each beside the same job on this machine's disk."""

import copy
import fnmatch
import json
import subprocess
import sys
import uuid
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import yaml

from benchmarks.criteo_data import write_criteo
from fullcount.data.manifest import MANIFEST_NAME
from tests.deploy import support
from tests.deploy.seaweed import BUCKET

_CONFIGS = {
    "flights": "benchmarks/flights.yaml",
    "module": "benchmarks/flights.yaml",
    "related": "configs/flights.yaml",
    "criteo": "configs/criteo-features.yaml",
    "short": "configs/criteo-features.yaml",
}
SAME_BYTES = {
    "examples": ["Split-*"],
    "statistics": ["Split-*"],
    "transformed_examples": ["Split-*"],
    "transform_graph": ["plan/*", "transform_fn/assets/*"],
    "model": ["*/model.json"],
    "evaluation": ["evaluation.json"],
}
# The second pass's graph needs the first's vocabulary, and the workers need the helper.
TWO_PASSES = """
import tensorflow as tf
import tensorflow_transform as tft
from flights import preprocessing_fn as usual
from own.helper import SCALE

def preprocessing_fn(inputs):
    outputs = usual(inputs)
    spread = tft.scale_to_z_score(tf.cast(outputs["carrier"], tf.float32))
    return {**outputs, "spread": spread * SCALE}
"""


class Job:
    """`settings` name local files, which are uploaded. `python` makes the local run."""

    def __init__(self, store, folder, settings, python=sys.executable):
        self.store, self.folder, self.settings, self._python = store, folder, settings, python
        sections = [settings["input"], *settings.get("tables", {}).values()]
        self._urls = {
            path: store.upload(_files_at(path), f"inputs/{folder.name}/{Path(path).stem}")
            for path in {section["path"] for section in sections}
        }
        self.files, self.input = _files_at(sections[0]["path"]), self._urls[sections[0]["path"]]

    @staticmethod
    def settings_of(name):
        config = yaml.safe_load((path := support.ROOT / _CONFIGS[name]).read_text())
        for section in config["input"], *config.get("tables", {}).values():
            section["path"] = str((path.parent / section["path"]).resolve())
        return config | {"parallelism": {"memory": "4GB"}}

    @classmethod
    def named(cls, name, store, folder, python=sys.executable):
        config = cls.settings_of(name)
        config["trainer"]["trees"] = 10
        if name == "flights":
            config["evaluation"] = {"slices": ["carrier", "origin"]}
        elif rows := {"criteo": 1_000_000, "short": 250_000}.get(name):
            config["input"]["path"] = str(write_criteo(folder / "data", rows))
            config["trainer"] |= {"method": "streaming", "trees": 5}
        elif name == "related":
            del config["evaluation"]["gate"]  # Ten trees do not pass it.
        elif name == "module":
            config = yaml.safe_load(support.flights_config(folder).read_text())
            config |= {"transform": {"module_file": "two_passes.py"}, "evaluation": {}}
            (folder / "two_passes.py").write_text(TWO_PASSES)
            (folder / "own").mkdir()
            (folder / "own" / "helper.py").write_text("SCALE = 2.0\n")
        return cls(store, folder, config, python)

    def config(self, beam_args=(), **sections):
        """With its input and an output of its own in the store."""
        config = copy.deepcopy(self.settings)
        for section in config["input"], *config.get("tables", {}).values():
            section["path"] = self._urls[section["path"]]
        config["parallelism"]["beam_args"] = list(beam_args)
        return self._written(config | sections, f"s3://{BUCKET}/outputs/{uuid.uuid4().hex}")

    def _written(self, config, output):
        config = config | {"output": output, "push": {"to": f"{output}/serving"}}
        path = self.folder / f"{uuid.uuid4().hex}.yaml"
        path.write_text(yaml.safe_dump(config, sort_keys=False))
        return path

    @cached_property
    def local(self):
        command = "-m", "fullcount", "run", self._written(self.settings, "local"), "--json"
        return json.loads(support.call(self._python, *command).stdout)

    def assert_as_local(self, summary):
        assert summary["status"] == "complete" and summary["metrics"] == self.local["metrics"]
        for name, component in self.local["components"].items():
            stored = summary["components"][name]
            assert [stored.get(k) for k in ("rows_in", "rows_out")] == [
                component.get(k) for k in ("rows_in", "rows_out")
            ]
            for key in component["artifacts"].keys() & SAME_BYTES:
                folder, url = Path(component["artifacts"][key]), stored["artifacts"][key]
                names = [
                    str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()
                ]
                assert sorted(self.store.names(url)) == sorted(names)
                same = [n for pattern in SAME_BYTES[key] for n in fnmatch.filter(names, pattern)]
                assert same, key
                if MANIFEST_NAME in names:
                    ledger = _ledger(self.store.read(f"{url}/{MANIFEST_NAME}"))
                    assert ledger == _ledger((folder / MANIFEST_NAME).read_bytes()), key
                for file in same:
                    assert self.store.read(f"{url}/{file}") == (folder / file).read_bytes(), (
                        key,
                        file,
                    )


def _files_at(path):
    return sorted(Path(path).iterdir()) if Path(path).is_dir() else [Path(path)]


def _ledger(manifest):
    """The rows in, out and dropped for each file, wherever that is kept."""
    files = json.loads(manifest)["ledger"]["files"]
    return sorted((Path(source).name, json.dumps(counts)) for source, counts in files.items())


def output_of(config):
    return yaml.safe_load(config.read_text())["output"]


class Machine:
    """Runs commands that share nothing with another's but the config and the store."""

    def __init__(self, store, folder, port=None, python=sys.executable):
        self._command = [python, "-m", "fullcount"]
        (folder := folder / uuid.uuid4().hex).mkdir()
        self.folder, self.environment = folder, store.environment(port) | {"TMPDIR": str(folder)}

    def __call__(self, *args, **options):
        return support.call(*self._command, *args, env=self.environment, **options)

    def run(self, config, *flags):
        return json.loads(self("run", config, "--json", *flags).stdout)

    @contextmanager
    def running(self, config, *flags):
        command = [*self._command, "run", config, "--json", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=self.environment, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()


def summary_of(process):
    printed, notes = process.communicate(timeout=1200)
    assert process.returncode == 0, notes
    return json.loads(printed) | {"notes": notes}
