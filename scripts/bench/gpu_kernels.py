"""The Triton kernel's block sizes on a GPU, one change at a time, beside cuSPARSE and cuBLAS. The graphs are synthetic.

    python -m scripts.bench.gpu_kernels [--seconds 120]
    python -m scripts.bench.gpu_kernels --dry        a tiny case under Triton's interpreter, whose times mean nothing

Each time stands beside its error against float64. A change that wins on all the cases belongs in `Tuning`.
"""
