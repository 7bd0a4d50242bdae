"""The GPU back end. Importing any module here but `tuning` imports Triton, which reads TRITON_INTERPRET at that moment.

In the device functions, capitals are constants of the compiled variant, and an argument of None compiles its use away.
Widths and strides are among the constants, so that loads are as wide as the rows' alignment allows. Row numbers are
int64 before they meet a stride. Nothing uses atomics: sums are split and joined in a fixed order.
"""
