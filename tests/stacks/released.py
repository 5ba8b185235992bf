"""Finished runs of these jobs that the first release wrote, in format 1."""

import json
import tarfile
from pathlib import Path


def unpack(name, folder):
    """Put the run in `folder`. Returns what each rank of its job gave."""
    with tarfile.open(Path(__file__).with_name("version-1") / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "results.json").read_text())
