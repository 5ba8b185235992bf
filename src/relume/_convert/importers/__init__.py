"""Another tool's checkpoint as a new run. No code in it is ever run."""

from __future__ import annotations

import os

from relume._checkpoint import checkpoints
from relume._convert.importers import formats
from relume._convert.importers.objects import ImportOptions, ImportPlan, plan_import, size_of
from relume._convert.importers.snapshot import snapshot_of
from relume._engine.catalog.history import check_tag
from relume._engine.repair.progress import Watch
from relume._engine.session.controller import Controller
from relume._engine.session.run import SaveRequest
from relume._group import Solo
from relume._storage import is_url
from relume.errors import CheckpointError, _OptionError


def import_run(source: str, destination: str, options: ImportOptions, tag: str | None, watch: Watch) -> ImportPlan:
    """Save `source` as the first checkpoint in the folder `destination`. Returns what it was made into."""
    check_tag(tag)
    if is_url(destination) or "{node}" in destination or os.path.isfile(destination):
        raise _OptionError(f"RUN must be one folder, not {destination}. Any job can start from it with init_from.")
    if checkpoints(destination):
        raise _OptionError(f"{destination} holds checkpoints already. Import into a new folder.")
    with Solo().collective(CheckpointError, f"reading {source}"):
        plan = plan_import(formats.read(source, keep_names=options.keep_names), options)
    size_bytes = sum(size_of(each.value) for each in plan.objects.values())
    with Solo().collective(CheckpointError, f"importing {source}"), watch("importing", size_bytes) as advance:
        snapshot = snapshot_of(plan, advance)
        with Controller(directory=destination, group="self", background=False, redundancy="none") as controller:
            controller.save_snapshot(snapshot, SaveRequest(plan.step, plan.metrics, None if tag == "latest" else tag))
    return plan
