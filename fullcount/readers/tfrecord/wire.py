"""The protobuf tags of tf.Example. Every field in it is length-delimited.

Example { 1: Features { repeated 1: entry { 1: name, 2: Feature } } }
Feature { one of 1, 2, 3: list { 1: values } }
"""

FIELD_1 = 0x0A
FIELD_2 = 0x12

# A Feature's kind is the tag of the list it holds.
NO_KIND = 0
BYTES = 0x0A
FLOAT = 0x12
INT64 = 0x1A
