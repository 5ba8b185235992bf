"""The commands of the manual, and a folder in which they can run as they are written."""

import json
import re
import shutil

from tests.support.processes import ROOT


def recipe(pattern):
    """The one line of docs/clusters.md that matches."""
    (line,) = re.findall(f"^{pattern}$", (ROOT / "docs" / "clusters.md").read_text(), re.M)
    return line


def furnish(folder, **options):
    """Give `folder` the example scripts, and a simulate.py and train.py with these options for their Checkpointer."""
    for script in ("slurm/requeue.sh", "openmpi/graceful.sh"):
        shutil.copy(ROOT / "examples" / script, folder)
    for name in ("simulate", "train"):
        (folder / f"{name}.py").write_text(
            f"import runpy, sys\nsys.path.append({str(ROOT)!r})\n"
            f"sys.argv[1:] = ['long.{name}', {json.dumps([options])!r}]\n"
            "runpy.run_module('tests.launch.programs.rank', run_name='__main__')\n"
        )
    return folder
