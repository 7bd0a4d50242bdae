"""The local operations of training, behind one interface with several back ends. Knows nothing of ranks."""

from dgcn.kernels.attention import Attention, EdgeDropout, EdgeMask, Score, Softmax
from dgcn.kernels.base import (
    NO_EPILOGUE,
    Block,
    DropoutMask,
    Epilogue,
    Kernel,
    Neighbours,
    Norm,
    Product,
    Scales,
    row_major,
)
from dgcn.kernels.factory import make_kernel
from dgcn.kernels.noise import KeyStream

__all__ = [
    "NO_EPILOGUE",
    "Attention",
    "Block",
    "DropoutMask",
    "EdgeDropout",
    "EdgeMask",
    "Epilogue",
    "Kernel",
    "KeyStream",
    "Neighbours",
    "Norm",
    "Product",
    "Scales",
    "Score",
    "Softmax",
    "make_kernel",
    "row_major",
]
