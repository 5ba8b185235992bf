"""Which ranks see which files, and moving bytes between them.

A `Topology` gives each slot its node and its volume, and has one rank keep each volume's books. Whoever needs a range
of a file pulls it through `transfer`. `rows` takes rows by id to their homes, and `votes` decides at a step's end.
"""
