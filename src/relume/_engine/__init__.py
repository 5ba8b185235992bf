"""The protocols, with a package for each operation. Each imports only from those after it here.

A `job` decides when to save, `healing` when to go back, and `run` keeps the line of checkpoints. They call on
`archive`, `save`, `repair` and `restore`, which work on a `catalog` of the files that the `cluster` sees. All of it
takes its clock and threads from a `Runtime`, so the simulator runs the real code.

No work outlives its owner. A buffer is reused only when its reader has ended, and a call that has timed out has its
`CancelToken` cancelled, so it can't write or delete when it wakes.
"""
