"""One save: staging, writing and the commit.

`Staging` copies a snapshot to where its `SavePlan` says, and a `Handover` has what is still to be copied. The
`CheckpointWriter` settles who writes what (`dedup`), has a `FileBuilder` hash and write each file, and commits.

A record proves a complete checkpoint. Every rank writes and syncs its data and redundancy, and all agree on that. Only
then does every volume get the record, so one sound record anywhere is enough.
"""
