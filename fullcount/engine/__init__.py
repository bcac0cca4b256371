"""Work units, running them on Beam, and the ledger that accounts for their rows."""

from fullcount.engine.ledger import Counts, Ledger, OutputFile, Receipt, Unit, reconcile
from fullcount.engine.parallelism import Parallelism
from fullcount.engine.runner import Needs, run_units
from fullcount.engine.spare_cores import map_in_order
from fullcount.engine.stored_job import always
