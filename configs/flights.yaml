# Will a flight arrive more than 15 minutes late? `make run` unpacks the data.
name: flights
input:
  path: ../data/flights
  expected_rows: 336776
  derive:
    late: arr_delay > 15  # Missing for cancelled and diverted flights, which the Trainer drops.
splits: {train: rest, eval: 1mo}  # It learns from January to November, and is judged on December.
examples: {split_by_time: time_hour}
parallelism: {workers: auto}
features:  # Only what is known before departure.
  time_hour: {time: [weekday]}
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
evaluation:
  slices: [carrier, origin, {distance: {buckets: 4}}]
  gate:
    auc: {min: 0.6}
    logloss:
      - {max_increase: 0.005}  # Compared with the model in use.
      - {max_increase: 0.05, each_slice: true, min_rows: 1000}
push: {to: ../runs/flights/serving}
output: ../runs/flights
