"""From input files to the shuffled splits of an Examples artifact."""
