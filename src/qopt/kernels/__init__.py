"""Fixed-point kernels on NumPy arrays, channels last. The manual is docs/kernels.md.

An operator is built once from its constants and then called, `op(x, out=None, threads=1)`.
Every back end and thread count gives the same bits.
"""

from qopt.kernels._arrays import KernelError
from qopt.kernels._backends import available_backends, current_backend, use_backend
from qopt.kernels._concat import Concat
from qopt.kernels._convolution import Convolution, MatMul, VariableMatMul
from qopt.kernels._elementwise import Add, FloatAdd, Multiply, Term
from qopt.kernels._multiplier import Multiplier, Rounding
from qopt.kernels._piecewise import Piece, PiecewiseLinear
from qopt.kernels._pooling import AveragePool, FloatAveragePool, MaxPool
from qopt.kernels._quantization import Dequantize, Quantization, Quantize
from qopt.kernels._requantization import Requantize
from qopt.kernels._softmax import Softmax
from qopt.kernels._tables import InterpolatedTable, Table

__all__ = [
    "Add",
    "AveragePool",
    "Concat",
    "Convolution",
    "Dequantize",
    "FloatAdd",
    "FloatAveragePool",
    "InterpolatedTable",
    "KernelError",
    "MatMul",
    "MaxPool",
    "Multiplier",
    "Multiply",
    "Piece",
    "PiecewiseLinear",
    "Quantization",
    "Quantize",
    "Requantize",
    "Rounding",
    "Softmax",
    "Table",
    "Term",
    "VariableMatMul",
    "available_backends",
    "current_backend",
    "use_backend",
]
