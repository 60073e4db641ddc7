"""A program that imports qopt first finds onnx as it would without."""

import subprocess
import sys

PROGRAM = """
import sys
import qopt.graph
import onnx

assert "ml_dtypes" not in sys.modules
assert onnx._mapping.TENSOR_TYPE_MAP[onnx.TensorProto.FLOAT].np_dtype == "float32"
tensor = onnx.helper.make_tensor("t", onnx.TensorProto.BFLOAT16, [2], [1.5, -2])
array = onnx.numpy_helper.to_array(tensor)

import ml_dtypes

assert array.dtype == ml_dtypes.bfloat16 and array.tolist() == [1.5, -2]
assert onnx.numpy_helper.from_array(array).data_type == onnx.TensorProto.BFLOAT16
"""


def test_types_that_are_loaded_late_still_work():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
