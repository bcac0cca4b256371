"""Work units, running them on Beam, and the ledger that accounts for their rows."""

from fullcount.engine.ledger import Counts, Ledger, reconcile
from fullcount.engine.manifest import Manifest, read_manifest, write_manifest
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.runner import run_units
from fullcount.engine.spare_cores import map_in_order
from fullcount.engine.storage import atomic_path, work_area
from fullcount.engine.units import OutputFile, Receipt, Unit

__all__ = [
    "Counts",
    "Ledger",
    "Manifest",
    "OutputFile",
    "Parallelism",
    "Receipt",
    "Unit",
    "atomic_path",
    "map_in_order",
    "read_manifest",
    "reconcile",
    "run_units",
    "work_area",
    "write_manifest",
]
