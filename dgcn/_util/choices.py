"""What the library and the flags both offer. Free of torch, so that `--help` and the cost model can use it."""

LINK_LOSSES = ("bce", "bpr", "softmax")
KERNELS = ("auto", "native", "triton", "torch", "torch-sparse", "torch-scatter")

EXACT_BITS = 32
QUANTISED_BITS = (16, 8, 4, 2)
ACTIVATION_BITS = (EXACT_BITS, *QUANTISED_BITS)


def packed_row_bytes(width: int, bits: int) -> int:
    """A quantised row: two bfloat16 bounds, and its levels."""
    return 4 + -(-width * bits // 8)
