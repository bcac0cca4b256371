# Like criteo.py, but without TensorFlow, and missing numbers stay missing. For
# synthetic rows in Criteo's shape, first run
#   python -m benchmarks.criteo_data runs/data/criteo --rows 1000000
name: criteo-features
input:
  path: ../runs/data/criteo
  delimiter: tab
  columns: [label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13,
            C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
            C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
splits: {train: 2, eval: 1}
parallelism: {workers: auto, memory: 1GB}
features:
  "I*": [number, {buckets: 10}]
  "C*": {category: {min_count: 5}}
trainer:
  label: label
  task: classification
  trees: 50
output: ../runs/criteo-features
