# The flights job with a Keras model in place of trees. `make run` unpacks the data.
# It needs the `tfx` extra.
name: keras_flights
input:
  path: ../../data/flights
transform:
  module_file: flights_keras.py
  statistics: false
trainer:
  label: late
  module_file: flights_keras.py
  custom_config: {batch_size: 256, epochs: 3}
output: ../../runs/keras_flights
