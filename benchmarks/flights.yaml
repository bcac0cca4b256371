# A fixed model of 100 trees and 8 columns, to time scoring with. Its random split flatters it.
name: flights
input:
  path: ../data/flights
  expected_rows: 336776
  derive:
    late: arr_delay > 15  # Missing for cancelled and diverted flights, which the Trainer drops.
splits: {train: 2, eval: 1}
parallelism: {workers: auto}
features:  # Only what is known before departure.
  month: number
  day: number
  sched_dep_time: number
  sched_arr_time: number
  distance: number
  carrier: category
  origin: category
  dest: category
  "*": ignore
trainer:
  label: late
  task: classification
  trees: 100
output: ../runs/benchmarks/flights
