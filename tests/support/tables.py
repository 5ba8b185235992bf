"""A table of which a few rows change in each step, and a job that archives it as deltas."""

import queue

import numpy as np

import relume

ROWS, COLUMNS = 6000, 32
TABLE_BYTES = ROWS * COLUMNS * 4


def table_at(step):
    table = np.random.default_rng(0).normal(size=(ROWS, COLUMNS)).astype(np.float32)
    for each in range(1, step + 1):
        generator = np.random.default_rng(each)
        table[generator.choice(ROWS, ROWS // 50, replace=False)] = generator.normal(size=(ROWS // 50, COLUMNS))
    return table


def archive_table(folder, archive, steps, archived=None, group=None, **options):
    """Save each of `steps`, and call `archived` with its event before the next. Returns the step that it resumed."""
    rank, size = (group.rank, group.size) if group else (0, 1)
    rows = slice(ROWS * rank // size, ROWS * (rank + 1) // size)
    local, events = table_at(0)[rows], queue.SimpleQueue()
    options |= {"group": group, "node": f"n{rank}"} if group else {}
    with relume.Checkpointer(folder, archive=archive, archive_deltas=True, on_event=events.put, **options) as ckpt:
        ckpt.track(table=relume.Shard(local, offset=[rows.start, 0], shape=[ROWS, COLUMNS]))
        resumed = ckpt.resume()
        assert np.array_equal(local, table_at(resumed)[rows])
        for step in steps:
            local[:] = table_at(step)[rows]
            ckpt.save(step, wait=True)
            while rank == 0 and ((event := events.get(timeout=120))["event"], event["step"]) != ("archive", step):
                pass
            if archived:
                archived(event)
    return resumed
