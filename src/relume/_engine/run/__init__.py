"""A run that is open for writing.

`Run` chooses the checkpoint to go on from, and extends the line of checkpoints that follows it. Its `Housekeeper`
claims the folder, protects what is kept and deletes the rest. `Tracking` holds the program's objects, and `Saver` has
at most one save of them in flight.
"""
