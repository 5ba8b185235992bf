"""Runs of these jobs and of `released_jobs`, as each released format has them. They are never made again."""

import json
import tarfile
from pathlib import Path


def unpack(name, folder, version=1):
    """Put the run in `folder`. Returns what each rank of its job gave, when nothing interrupted it."""
    with tarfile.open(Path(__file__).with_name(f"version-{version}") / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "results.json").read_text())
