"""Runs jobs on other machines, through Dask, Flink, Spark or any other Beam runner."""
