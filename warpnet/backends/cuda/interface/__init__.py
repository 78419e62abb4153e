"""What Python and the kernels must agree on: params structs, compiled tiles, and constants.

Each fact is written here once. The build turns each module into a C++ header of the same name, such as
"interface/gemm.h" (see `headers`), so the two sides cannot drift apart.

Matrices are row-major and contiguous unless a pitch is given. Pitches and strides count elements. A null pointer leaves
out the step that it feeds.
"""
