"""`Rows` as vector code for the processor, compiled by Numba."""
