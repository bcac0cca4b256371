"""From input files to the splits of an Examples artifact."""
