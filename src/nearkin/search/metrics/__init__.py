"""The metrics: `registry` names them, and each family has a module.

One function per metric gives the exact distance, in float64, for dense and sparse rows alike. It
takes a row of any dtype, a float64 query and the metric's parameters. NaN means undefined.
"""
