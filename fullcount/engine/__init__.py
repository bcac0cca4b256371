"""Work units, running them on threads, processes or Beam, and the ledger of their rows."""

from fullcount.engine.ledger import Counts, Ledger, OddCells, OutputFile, Receipt, Unit, reconcile
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.runner import Needs, map_in_order, run_units
from fullcount.engine.stored_job import always
