"""Evaluates a preprocessing_fn's analyzers: one pass over the units per phase, for all of them."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from fullcount.data.readers.dataset import Chain, ChainUnit
from fullcount.engine import Ledger, Parallelism, Receipt, map_in_order, reconcile, run_units
from fullcount.engine.user_modules import reported_at
from fullcount.errors import InputError, naming, notify
from fullcount.features.token_counts import SpillWriter
from fullcount.storage.files import atomic_path
from fullcount.tensorflow.tensors import RawFeatures
from fullcount.tensorflow.transform.accumulators import Accumulator
from fullcount.tensorflow.transform.analyzers import Analyzer, find_analyzers
from fullcount.tensorflow.transform.cache import UnitFiles, UnitState, analyzer_key, unit_key
from fullcount.tensorflow.transform.graph import Fingerprinter, components, feature_behind
from fullcount.tensorflow.transform.program import NEEDS, Program
from fullcount.tensorflow.transform.results import check_file_names, sink_values
from fullcount.tensorflow.transform.tracing import Tracer

# Tokens a worker holds before it counts them and writes the counts out.
HELD_BYTES = 48 * 2**20
_UNCACHED = "uncached-"


@dataclass(frozen=True)
class Caches:
    """The analyzer cache to read, and the one to write."""

    old: Path | None = None
    new: Path | None = None


@dataclass
class Analysis:
    """`cached_rows` are those that the first phase took from the cache instead of reading."""

    ledger: Ledger
    phases: int = 0
    cached_rows: int = 0
    stock_analyzers: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()


def analyze(
    tracer: Tracer, chain: Chain, parallelism: Parallelism, work_dir: Path, caches: Caches
) -> Analysis:
    """Binds every analyzer's result in `tracer`."""
    analysis = Analysis(Ledger())
    check_file_names(find_analyzers(tracer.unbound_sinks()))
    while not tracer.is_complete:
        if analysis.phases:
            tracer.next_phase()
            caches = Caches()  # Later phases depend on all the rows, so new rows outdate them.
        folder = work_dir / f"phase-{analysis.phases}"
        _run_phase(tracer, chain, parallelism, folder, caches, analysis)
        analysis.phases += 1
    return analysis


def _run_phase(
    tracer: Tracer,
    chain: Chain,
    parallelism: Parallelism,
    folder: Path,
    caches: Caches,
    analysis: Analysis,
) -> None:
    analyzers = _ready_analyzers(tracer)
    keys = _analyzer_keys(tracer, analyzers)
    distinct = dict(zip(keys, analyzers, strict=True))
    uncached = [distinct[key].name for key in keys if key.startswith(_UNCACHED)]
    files, receipts = {}, []
    for unit in chain.units:
        key = unit_key(chain.inner_unit(unit), chain.datasets[unit.dataset].conversions)
        files[unit.key] = UnitFiles(folder, key)
        if caches.old and (state := UnitFiles(caches.old, key).reusable_state(distinct)):
            files[unit.key] = UnitFiles(caches.old, key)
            receipts.append(Receipt(unit.key, state.rows, state.rows))
            analysis.cached_rows += state.rows
    if caches.old and not receipts:
        _warn_of_unused_cache(uncached)

    unread = [unit for unit in chain.units if files[unit.key].folder == folder]
    work = _accumulating(tracer, distinct, chain, {unit.key: files[unit.key] for unit in unread})
    spills = {unit_files.spill for unit_files in files.values() if not caches.new}
    label = f"Analysing, pass {analysis.phases + 1}"
    identity = " ".join([*keys, *(files[unit.key].key for unit in unread)])
    with tracer.locating_errors():
        receipts += run_units(
            work,
            unread,
            parallelism,
            folder,
            label=label,
            needs=NEEDS,
            resume=identity,
            stays=spills.__contains__,
        )
    analysis.ledger = reconcile(chain.units, receipts)
    analysis.stock_analyzers += tuple(a.name for a in analyzers if a.stock_reason)
    analysis.columns += tuple(work.columns)

    results = _merged(distinct, list(files.values()))
    graph = tracer.graph.function_graph
    with reported_at(tracer.file):  # Stock analysis may call the user's key_fn or PTransform.
        values = sink_values(analyzers, [results[key] for key in keys], graph, parallelism, folder)
    tensors = [sink.tensor for analyzer in analyzers for sink in analyzer.sinks]
    tracer.bind({tensor.name: (values[tensor.name], tensor.dtype) for tensor in tensors})
    if caches.new and not uncached:
        for unit_files in files.values():
            unit_files.keep_in(caches.new, is_cached=unit_files.folder != folder)


def _warn_of_unused_cache(uncached: Sequence[str]) -> None:
    reason = "it was made from other files, by other analyzers or by stock Transform"
    if uncached:
        reason = (
            f"{uncached[0]} needs stock analysis, or depends on a table, variable or Python "
            "function whose content the graph does not show"
        )
    notify(f"The analyzer cache is not used, because {reason}.")


def _ready_analyzers(tracer: Tracer) -> list[Analyzer]:
    try:
        is_ready = tracer.readiness().ready_to_run
        waiting = find_analyzers(tracer.unbound_sinks())
        ready = [analyzer for analyzer in waiting if all(map(is_ready, analyzer.tensors))]
    except ValueError as error:
        raise InputError(f"The preprocessing_fn cannot be analysed: {error}") from error
    if not ready:
        raise InputError(f"The analyzer {waiting[0].name} depends on its own result.")
    return ready


def _analyzer_keys(tracer: Tracer, analyzers: Sequence[Analyzer]) -> list[str]:
    """Equal keys mean equal accumulators, in this run or another."""
    features = tracer.features
    inputs = (
        (tensor, f"{name} {position} {tensor.dtype} {features.representations[name]}".encode())
        for name, value in tracer.graph.inputs.items()
        for position, tensor in enumerate(components(value))
    )
    fingerprint = Fingerprinter(tracer.graph.function_graph, inputs)
    keys = []
    for analyzer in analyzers:
        if analyzer.is_cacheable and (computation := fingerprint(analyzer.tensors)):
            keys.append(analyzer_key(analyzer.accumulator, computation))
        else:
            keys.append(f"{_UNCACHED}{uuid.uuid4().hex}")
    return keys


def _accumulating(
    tracer: Tracer, analyzers: Mapping[str, Analyzer], chain: Chain, files: Mapping[str, UnitFiles]
) -> "_AccumulateUnit":
    raw, feeds = {}, {}
    for key, analyzer in analyzers.items():
        if name := _raw_feature(tracer, analyzer):
            raw[key] = name
        else:
            feeds[key] = {f"{key}_{index}": t for index, t in enumerate(analyzer.tensors)}
    tensors = {name: tensor for feed in feeds.values() for name, tensor in feed.items()}
    program = tracer.program(tensors) if tensors else None
    accumulators = {key: (a.accumulator, list(feeds.get(key, ()))) for key, a in analyzers.items()}
    return _AccumulateUnit(program, tracer.features, chain, accumulators, raw, files)


def _raw_feature(tracer: Tracer, analyzer: Analyzer) -> str | None:
    """The feature whose values are all that a vocabulary counts, if there is one."""
    if analyzer.skips_empty is None:
        return None
    name = feature_behind(analyzer.tensors[0], tracer.graph.inputs, analyzer.skips_empty)
    return name if name and tracer.features.is_plain(name) else None


def _merged(analyzers: Mapping[str, Analyzer], units: Sequence[UnitFiles]) -> dict[str, Any]:
    """Merges in unit order, so that neither the workers nor the cache can change a result."""
    merged = {key: analyzer.accumulator() for key, analyzer in analyzers.items()}
    for files in units:
        states = files.load().accumulators
        for key, accumulator in merged.items():
            accumulator.merge(states[key], files.spill)
    return {key: accumulator.result() for key, accumulator in merged.items()}


@dataclass(frozen=True)
class _AccumulateUnit:
    """Each accumulator is fed the program's tensors listed with it, or its feature in `raw`."""

    program: Program | None  # First, since unpickling it loads the module the rest may refer to.
    features: RawFeatures
    chain: Chain
    accumulators: Mapping[str, tuple[Callable[[], Accumulator], Sequence[str]]]
    raw: Mapping[str, str]
    files: Mapping[str, UnitFiles]

    @property
    def columns(self) -> list[str]:
        fed = self.program.inputs if self.program else ()
        needed = {*fed, *self.raw.values()}
        return self.features.columns(name for name in self.features.type_specs if name in needed)

    def __call__(self, unit: ChainUnit) -> Receipt:
        accumulators = {key: create() for key, (create, _) in self.accumulators.items()}
        columns, features, program = self.columns, self.features, self.program

        def prepare(batch: pa.RecordBatch) -> tuple[int, list[Any]]:
            with naming(unit.source):
                selected = features.select(batch, columns)
                tensors = program(features.tensors(selected, program.inputs)) if program else {}
                raw = {key: [features.values(selected, name)] for key, name in self.raw.items()}
            return batch.num_rows, [
                raw.get(key) or accumulators[key].prepare([tensors.pop(name) for name in names])
                for key, (_, names) in self.accumulators.items()
            ]

        rows, files = 0, self.files[unit.key]
        with atomic_path(files.spill) as path, path.open("wb") as file:
            spill = SpillWriter(file)
            for batch_rows, prepared in map_in_order(prepare, self.chain.read(unit, columns)):
                rows += batch_rows
                for accumulator, values in zip(accumulators.values(), prepared, strict=True):
                    accumulator.add(values)
                if sum(a.held_bytes for a in accumulators.values()) > HELD_BYTES:
                    for accumulator in accumulators.values():
                        accumulator.flush(spill)
            for accumulator in accumulators.values():
                accumulator.flush(spill)
        files.save(UnitState(rows, {key: a.state() for key, a in accumulators.items()}))
        return Receipt(unit.key, rows, rows)
