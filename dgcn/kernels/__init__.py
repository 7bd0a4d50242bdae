"""The local operations of training, behind one interface with several back ends. Knows nothing of ranks."""

from dgcn.kernels.base import Block, DropoutMask, Kernel, Product
from dgcn.kernels.factory import make_kernel

__all__ = ["Block", "DropoutMask", "Kernel", "Product", "make_kernel"]
