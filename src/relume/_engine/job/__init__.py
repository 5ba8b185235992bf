"""One launch of a script, from its Checkpointer's creation to its end.

Every way in calls `Job`. It runs each collective call so that the ranks stay in step, and has one way to end. At a step
boundary it asks `Loop` what is due, lets the guard review the step, and has `Saving` hand a snapshot to the run's
`Saver`. Nothing below it calls back: the guard returns its verdict, and a background save leaves its failure for the
next call.
"""
