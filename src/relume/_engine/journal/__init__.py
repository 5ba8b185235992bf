"""The record of a run's steps.

A *leg* is the steps that one job has run after one restore. Rank 0 writes each leg's metrics to *pages*, which name the
leg and the step that they go on from. Those are the run's history: they are kept for good, and copied to every volume
and to the archive. Every rank also logs fingerprints of the steps that follow a save, which are the ones that a restart
runs again, and compares with. Nothing here is needed to restore a checkpoint, so none of it may fail a job.
"""
