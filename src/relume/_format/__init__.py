"""What the stored bytes mean. Pure: nothing here touches a disk or a peer.

A `Record` names a checkpoint's data files (`container`), and each rank's main file holds its `Manifest`. A redundancy
map says how the files are protected, and the `Notes` hold what changes later. Each `parse` distrusts its input.

Order is the id (`names`): attempt, sequence, token. Each start claims an attempt above any that it can see. Steps and
file times decide nothing, and a record names the checkpoints that a rollback has abandoned.
"""
