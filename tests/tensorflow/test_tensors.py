import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from fullcount.tensorflow.tensors import array_to_tensor, tensor_to_array


@given(st.lists(st.binary(max_size=40)), st.integers(0, 3))
def test_strings_cross_to_tensorflow_and_back(strings, skipped):
    tensor = array_to_tensor(pa.array(strings, pa.large_binary()).slice(min(skipped, len(strings))))
    assert tensor.numpy().tolist() == strings[skipped:]
    assert tensor_to_array(tensor).to_pylist() == strings[skipped:]
