"""From input files to the shuffled splits of an Examples artifact."""

from fullcount.ingest.run import ingest
from fullcount.ingest.settings import IngestSettings

__all__ = ["IngestSettings", "ingest"]
