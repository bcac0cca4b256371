"""The first training rows, by which `auto` judges columns."""

from collections.abc import Sequence

from fullcount.features.automatic import Glimpse
from fullcount.kernels.columns import conform, make_batch
from fullcount.readers.chain import Chain
from fullcount.readers.schemas import concatenate, unify
from fullcount.statistics.counted import Counted

_ENOUGH_ROWS, _ENOUGH_BYTES = 50_000, 32 * 2**20


def glimpse_of(chain: Chain, counted: Counted | None, names: Sequence[str]) -> Glimpse:
    counts = [unit.rows for unit in chain.units]
    total = None if None in counts else sum(filter(None, counts))
    batches, size = [], 0
    for batch in (own for unit in chain.units if names for own in chain.read(unit, names)):
        batches.append(batch)
        if sum(map(len, batches)) >= _ENOUGH_ROWS or (size := size + batch.nbytes) >= _ENOUGH_BYTES:
            break
    else:
        total = sum(map(len, batches))
    if not batches:
        return Glimpse(make_batch({}, 0), None)
    schema = unify(batch.schema for batch in batches)

    def is_constant(name: str) -> bool:
        if not (counted and counted.path(name).exists()):
            return False
        return counted.tokens(name).column("count")[:2].to_pylist() == [total]

    return Glimpse(concatenate([conform(own, schema) for own in batches]), total, is_constant)
