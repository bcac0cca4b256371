# Will a flight arrive more than 15 minutes late? `make run` unpacks the data.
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
evaluation:
  slices: [carrier, [origin, month], {distance: {buckets: 4}}]
  gate:
    auc: {min: 0.7}
    logloss:
      - {max_increase: 0.005}  # Compared with the model in use.
      - {max_increase: 0.05, each_slice: true, min_rows: 1000}
push: {to: ../runs/flights/serving}
output: ../runs/flights
