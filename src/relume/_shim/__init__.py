"""libcombined.so: its sources, how it is built, and the Python that it calls."""
