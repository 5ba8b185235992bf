"""The layout and the arithmetic of redundancy. It knows bytes, not tensors, and touches no file.

`schemes` fits a scheme to the nodes, and groups slots so that no two of a group share a node. `stripes` cuts a group's
files into cells, computes their parity, and rebuilds a cell from the others.
"""
