"""Jobs that run from and to a store, each beside the same job on this machine's disk."""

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
from tests.deploy import support
from tests.deploy.seaweed import BUCKET

FLIGHTS = support.ROOT / "data" / "flights" / "flights.csv"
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
    def __init__(self, store, folder, files, config):
        self.store, self.folder, self.settings = store, folder, config
        self.files, self.input = files, store.upload(files, f"inputs/{folder.name}")

    @classmethod
    def named(cls, name, store, folder):
        files = [FLIGHTS]
        source = "configs/criteo-features.yaml" if name == "criteo" else "benchmarks/flights.yaml"
        config = yaml.safe_load((support.ROOT / source).read_text())
        config |= {} if name == "criteo" else {"evaluation": {"slices": ["carrier", "origin"]}}
        config["parallelism"] = {"memory": "4GB"}
        config["trainer"]["trees"] = 10
        if name == "criteo":
            files = sorted(write_criteo(folder / "data", 1_000_000).iterdir())
            config["trainer"] |= {"method": "streaming", "trees": 5}
        elif name == "module":
            files = [support.SAMPLE]
            config = yaml.safe_load(support.flights_config(folder).read_text())
            config |= {"transform": {"module_file": "two_passes.py"}, "evaluation": {}}
            (folder / "two_passes.py").write_text(TWO_PASSES)
            (folder / "own").mkdir()
            (folder / "own" / "helper.py").write_text("SCALE = 2.0\n")
        return cls(store, folder, files, config)

    def config(self, beam_args=(), **sections):
        """With an output of its own in the store."""
        output = f"s3://{BUCKET}/outputs/{uuid.uuid4().hex}"
        return self._written(self.input, output, beam_args, sections)

    def _written(self, input, output, beam_args, sections):
        config = self.settings | {"output": output, "push": {"to": f"{output}/serving"}}
        config["input"] = config["input"] | {"path": input}
        config["parallelism"] = config["parallelism"] | {"beam_args": list(beam_args)}
        path = self.folder / f"{uuid.uuid4().hex}.yaml"
        path.write_text(yaml.safe_dump(config | sections, sort_keys=False))
        return path

    @cached_property
    def local(self):
        input = self.files[0].parent if self.files[1:] else self.files[0]
        return support.run(self._written(str(input), "local", (), {}))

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
                for file in same:
                    assert self.store.read(f"{url}/{file}") == (folder / file).read_bytes(), (
                        key,
                        file,
                    )


def output_of(config):
    return yaml.safe_load(config.read_text())["output"]


class Machine:
    """Runs commands that share nothing with another's but the config and the store."""

    def __init__(self, store, folder, port=None):
        (folder := folder / uuid.uuid4().hex).mkdir()
        self.folder, self.environment = folder, store.environment(port) | {"TMPDIR": str(folder)}

    def __call__(self, *args, **options):
        return support.fullcount(*args, env=self.environment, **options)

    def run(self, config, *flags):
        return json.loads(self("run", config, "--json", *flags).stdout)

    @contextmanager
    def running(self, config, *flags):
        command = [sys.executable, "-m", "fullcount", "run", config, "--json", *flags]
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
