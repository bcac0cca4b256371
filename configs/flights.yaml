# Will a flight arrive more than 15 minutes late? `make install` unpacks the data.
name: flights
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
output: ../runs/flights
