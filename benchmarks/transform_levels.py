"""The measurements of the three-level Transform benchmark, for either side."""

import importlib
import inspect
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.utils import shared
from tensorflow_transform import impl_helper
from tensorflow_transform.beam import impl
from tfx_bsl.public import tfxio

from benchmarks.peers.stock import STOCK_BEAM_ARGS
from benchmarks.transform_data import FOLDER, Workload, batches_of
from fullcount import Parallelism
from fullcount.data.examples import open_examples, publish_examples
from fullcount.data.readers.dataset import Chain
from fullcount.data.readers.schemas import concatenate
from fullcount.engine import reconcile
from fullcount.storage.files import work_area
from fullcount.storage.layout import data_path
from fullcount.tensorflow.tensors import RawFeatures
from fullcount.tensorflow.transform.apply import BatchTransform
from fullcount.tensorflow.transform.fitting import Fitted, Preprocessing, fit
from fullcount.tensorflow.transform.program import Graph, Program

SPLITS = ("train", "eval")
STOCK_ARGS = [*STOCK_BEAM_ARGS, "--direct_num_workers=2"]
TWO_WORKERS = Parallelism(workers=2)

Step = Callable[[pa.RecordBatch], Any]


@dataclass(frozen=True)
class Case:
    """Both sides read the same gzip TFRecord files, and only the columns that the function uses."""

    workload: Workload
    mode: str

    @property
    def graph_dir(self) -> Path:
        return self.output("saved") / "transform_graph"

    def output(self, side: str) -> Path:
        return FOLDER / f"levels-{self.workload.name}-{self.workload.rows}-{self.mode}-{side}"

    def save_transform(self) -> None:
        """Regenerates the transform that levels 2 and 3 apply on both sides."""
        shutil.rmtree(self.graph_dir, ignore_errors=True)
        with work_area(FOLDER) as work_dir:
            self._fit(self.graph_dir, work_dir)

    def pipeline_seconds(self, side: str) -> float:
        """Level 1: analyse the train split, then transform and write both."""
        shutil.rmtree(self.output(side), ignore_errors=True)
        start = time.perf_counter()
        with work_area(FOLDER) as work_dir:
            (self._our_pipeline if side == "ours" else self._stock_pipeline)(work_dir)
        return time.perf_counter() - start

    def batch_seconds(self, batch_size: int) -> Iterator[tuple[int, str, float]]:
        """Levels 2 and 3, as (level, side, seconds), after one batch to warm up."""
        features, graph = RawFeatures(self.workload.schema), Graph.load(self._saved_model)
        program = Program(graph, graph.outputs)
        schema = tft.TFTransformOutput(str(self.graph_dir)).transformed_metadata.schema
        transform = BatchTransform(program, features, schema)
        source = self._source("train").Project(program.inputs)
        stock_step, stock_call = self._stock_steps(source, schema)
        steps: dict[tuple[int, str], Step] = {
            (2, "ours"): lambda batch: transform(batch)[0],
            (2, "stock"): stock_step,
            (3, "ours"): lambda batch: program(features.tensors(batch, program.inputs)),
            (3, "stock"): stock_call,
        }
        batches = self._batches(features, source.ArrowSchema().names, batch_size)
        ours, stock = steps[3, "ours"](batches[-1]), stock_call(batches[-1])
        for name in stock:
            np.testing.assert_array_equal(ours[name], stock[name], name)
        for (level, side), step in steps.items():
            step(batches[0])
            start = time.perf_counter()
            for batch in batches:
                step(batch)
            yield level, side, time.perf_counter() - start

    @property
    def _saved_model(self) -> Path:
        return self.graph_dir / tft.TFTransformOutput.TRANSFORM_FN_DIR

    def _function(self) -> Any:
        function = importlib.import_module(f"configs.{self.workload.name}").preprocessing_fn
        takes_config = "custom_config" in inspect.signature(function).parameters
        return partial(function, custom_config={}) if takes_config else function

    def _fit(self, graph_dir: Path, work_dir: Path) -> Fitted:
        tf1 = self.mode == "tf1"
        preprocessing = Preprocessing(
            self._function(), self.workload.schema, force_tf_compat_v1=tf1
        )
        train = open_examples(self.workload.examples("tfrecord")).dataset("train")
        return fit(preprocessing, [train], graph_dir, TWO_WORKERS, work_dir)

    def _our_pipeline(self, work_dir: Path) -> None:
        fitted = self._fit(self.output("ours") / "transform_graph", work_dir)
        examples = open_examples(self.workload.examples("tfrecord"))
        chain, staging = Chain([examples.dataset(s) for s in SPLITS]), work_dir / "examples"
        paths = [data_path(staging, SPLITS[p.dataset], p.position, "tfrecord") for p in chain.units]
        receipts = fitted.materialize(chain, paths, "tfrecord", TWO_WORKERS, work_dir)
        ledger, uri = (
            reconcile(chain.units, receipts),
            self.output("ours") / "transformed_examples",
        )
        publish_examples(uri, staging, SPLITS, "tfrecord", ledger, receipts)

    def _stock_pipeline(self, work_dir: Path) -> None:
        output = self.output("stock")
        context = tft_beam.Context(str(work_dir), force_tf_compat_v1=self.mode == "tf1")
        with beam.Pipeline(options=PipelineOptions(STOCK_ARGS)) as pipeline, context:
            raw = {}
            for split in SPLITS:
                source = self._source(split)
                raw[split] = pipeline | split >> source.BeamSource(), source.TensorAdapterConfig()
            transform_fn = raw["train"] | tft_beam.AnalyzeDataset(self._function())
            transform_fn | tft_beam.WriteTransformFn(str(output / "transform_graph"))
            for split in SPLITS:
                prefix = f"{output}/transformed_examples/Split-{split}/unit"
                (
                    (raw[split], transform_fn)
                    | f"Apply {split}" >> tft_beam.TransformDataset(output_record_batches=True)
                    | f"Encode {split}" >> tft_beam.EncodeTransformedDataset()
                    | f"Write {split}" >> beam.io.WriteToTFRecord(prefix, file_name_suffix=".gz")
                )

    def _source(self, split: str) -> Any:
        pattern = f"{self.workload.examples('tfrecord')}/Split-{split}/*"
        return tfxio.TFExampleRecord(pattern, schema=self.workload.schema)

    def _stock_steps(self, source: Any, schema: Any) -> tuple[Step, Step]:
        """Stock's DoFn with its conversion back to Arrow, and the bare call inside that DoFn."""
        tf1 = self.mode == "tf1"
        apply = impl._RunMetaGraphDoFn(
            None, shared.Shared(), set(), tf1, source.TensorAdapterConfig()
        )
        apply.setup()
        converter = impl_helper.make_tensor_to_arrow_converter(schema)
        adapter, state = source.TensorAdapter(), apply._make_graph_state(str(self._saved_model))

        def step(batch: pa.RecordBatch) -> pa.RecordBatch:
            (tensors,) = apply.process(batch, str(self._saved_model))
            return converter.convert(tensors)

        def call(batch: pa.RecordBatch) -> dict[str, tf.Tensor]:
            feeds = adapter.ToBatchTensors(batch, produce_eager_tensors=not tf1)
            if not tf1:
                return state.callable_get_outputs(feeds)
            outputs = state.callable_get_outputs(*(feeds[key] for key in state.inputs_tensor_keys))
            return dict(zip(state.outputs_tensor_keys, outputs, strict=True))

        return step, call

    def _batches(
        self, features: RawFeatures, columns: list[str], size: int
    ) -> list[pa.RecordBatch]:
        uri = self.workload.examples("tfrecord")
        decoded = (batch for split in SPLITS for batch in batches_of(uri, split, columns))
        rows = concatenate([features.select(batch, columns) for batch in decoded])
        return [concatenate([rows.slice(first, size)]) for first in range(0, rows.num_rows, size)]
