"""What the script holds besides its tracked state, and what its loop does with that.

Two views meet here. `scan.py` reads the values of the script's variables, and so shows what changes. `flow.py` reads
the source, and so shows which values a step takes over from the one before. `forgotten.py` names what does both and is
in no checkpoint. `selection.py` chooses for `track_all`, without what `process_state.py` finds. None of the script's
code is run for any of it.
"""
