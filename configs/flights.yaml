# An hour before it is due to leave: will a flight arrive more than 15 minutes late?
# `make run` unpacks the data.
name: flights
input:
  path: ../data/flights
  expected_rows: 336776
  derive:
    late: arr_delay > 15  # Missing for cancelled and diverted flights, which the Trainer drops.
    asked_at: time_hour + to_minutes(minute - 60)
  time: asked_at
tables:
  planes: {path: ../data/flights_tables/planes.csv, by: tailnum}
  weather: {path: ../data/flights_tables/weather.csv, by: origin, time: time_hour, windows: [3h]}
  departures:  # The input itself. A flight's delay is known once it has left.
    path: ../data/flights
    derive: {left_at: time_hour + to_minutes(minute + dep_delay)}
    time: left_at
    by: [origin, carrier, dest, tailnum]
    columns: [dep_delay]
    windows: [1h, 3h, 1d]
splits: {train: rest, eval: 1mo}  # It learns from January to November, and is judged on December.
parallelism: {workers: auto}
features:  # Only what is known before departure.
  sched_dep_time: number
  sched_arr_time: number
  distance: number
  carrier: category
  origin: category
  dest: category
  planes_year: number
  planes_seats: number
  "weather_*_last": number
  "departures_*_last": number
  "departures_*_mean_*": number
  "*": ignore
trainer:
  label: late
  task: classification
evaluation:
  slices: [carrier, origin, {distance: {buckets: 4}}]
  gate:
    auc: {min: 0.7}
    logloss:
      - {max_increase: 0.005}  # Compared with the model in use.
      - {max_increase: 0.05, each_slice: true, min_rows: 1000}
push: {to: ../runs/flights/serving}
output: ../runs/flights
