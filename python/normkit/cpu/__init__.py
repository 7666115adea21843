"""The cpu backend: bindings of the SIMD kernels in op_cpu/."""
