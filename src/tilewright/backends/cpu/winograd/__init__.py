"""Winograd's F(m, 3): a convolution by 3 taps at stride 1 as fewer, batched matmuls.

Along each of one or two axes, `m` results come from `m + 2` products in place of `3 m`. The image
and the filters are evaluated at `m + 2` points (Toom-Cook), a matmul for each point sums over the
channels, and the results are interpolated and fed to the convolution's epilogue. A large image goes
in blocks, whose transforms stay in one core's cache.
"""
