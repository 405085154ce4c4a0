"""Execution: threads, processes, scheduling, memory, precision and Numba compilation."""
