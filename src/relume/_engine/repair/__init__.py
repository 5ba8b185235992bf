"""Redundancy: writing it, checking it, and rebuilding from it.

`encode` writes copies and parity, `scrub` reads them back, and `rebuild` makes a checkpoint whole and protected again.
A repair puts the same bytes back under the same name. `verify`, `offline` and `prune` serve the command.
"""
