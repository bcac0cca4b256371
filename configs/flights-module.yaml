# Flights with a tf.Transform preprocessing_fn in place of `features`. It needs the `tfx` extra.
# It is the job of pipeline.py, whose split is random as in stock TFX. flights.yaml splits by time.
name: flights-module
input:
  path: ../data/flights
  expected_rows: 336776
splits: {train: 2, eval: 1}
parallelism: {workers: auto}
transform:
  module_file: flights.py
trainer:
  label: late
  task: classification
  trees: 100
output: ../runs/flights-module
