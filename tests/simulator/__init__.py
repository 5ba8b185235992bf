"""The real engine over a simulated disk, group and clock. `rules` judges each job.

Ranks and threads take turns in a seeded order, at every system call, wait and exchange. Every case is made from its
name, so a failure replays exactly: `python -m tests.simulator --replay every:xor:tear:310`. The faults are these.

Deaths. All ranks are killed at one system call, or one rank dies there or in the middle of an exchange. After a
power cut, each write and each folder entry that was not synced is kept or lost on its own, so they reorder. Writes
tear, and files may be padded with zeros.

Failing disks. A disk fills up at some call, or is full from the start. Up to six calls in a row fail with `EIO`,
`fsync` and `close` among them. Reads and writes move only some of their bytes. A call stalls for up to four times the
timeout and then completes, even if its job has given it up.

Interrupts. A first Ctrl-C reaches all ranks in the same call, and the program then saves again, only closes, or
lets it go uncaught. A second or third is raised at once, at any wait or system call. So is `SystemExit` on a background
thread, or in a callback.

Other writers. Another job, `prune`, `tag` or `mark-bad` starts at any call of a live job, and their calls
interleave. Meanwhile the lock file may be removed, or locks may grant every request or be local to a node.

Damage between jobs. Any file, local or archived, gets a flipped bit, or is truncated, swapped or deleted. The
records, the notes or the event log are lost, on one disk or on all. A node is replaced by an empty one, and may come
back later with old files. Ranks are shuffled over the nodes, added or removed.

Outdated listings. One rank does not see what other nodes have lately written, all listings lack the newest record,
or they show some moment of the job before.

Step numbers never repeat, even after a rollback. Other writers and outdated listings meet only undamaged runs.
"""
