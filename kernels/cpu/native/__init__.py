"""The kernels' source. Only the compiler's process imports it: see ``build``.

This is Numba without arrays or a runtime. Code sees memory through ``pointers``, computes on the
register ``tiles``, and is specialised by the constants in ``unit``, as C is by its defines.
"""
