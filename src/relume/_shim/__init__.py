"""libcombined.so: its sources, how it is built, and the Python that it calls.

`build` compiles combined.c for this Python and the user's MPI. In a program, that library loads Python, runs `start`,
and passes each call through `calls` to `relume.comb`.
"""
