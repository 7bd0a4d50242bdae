"""The local operations of training, behind one interface with several back ends. Knows nothing of ranks."""

from dgcn.kernels.base import NO_EPILOGUE, Block, DropoutMask, Epilogue, Kernel, Product, Scales, row_major
from dgcn.kernels.factory import make_kernel
from dgcn.kernels.noise import KeyStream

__all__ = [
    "NO_EPILOGUE",
    "Block",
    "DropoutMask",
    "Epilogue",
    "Kernel",
    "KeyStream",
    "Product",
    "Scales",
    "make_kernel",
    "row_major",
]
