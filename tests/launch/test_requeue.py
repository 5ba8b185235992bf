"""examples/slurm/requeue.sh on an old system. tests/cluster runs it under Slurm itself."""

import os
import shutil

from tests.support.processes import ROOT, run

TOOLS = {
    "env": f'case $1 in --ignore-signal*) exit 125;; esac; exec {shutil.which("env")} "$@"',
    "srun": 'exec "$@"',
    "scontrol": 'echo "scontrol $*"',
}


def test_the_command_ignores_the_warning_signal_under_an_env_that_cannot_arrange_it(tmp_path):
    for name, script in TOOLS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    task = 'kill -USR1 $$; printf "<%s>" "$SETTING" "$@"; module; exit 75'
    command = ["bash", ROOT / "examples/slurm/requeue.sh", "SETTING=on", "bash", "-c", task, "task", "a  b", "", "$c*"]
    exported = {"BASH_FUNC_module%%": "() { echo loaded; }", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    code, output = run(command, tmp_path, check=False, SLURM_JOB_ID=7, **exported)
    assert "<on><a  b><><$c*>loaded" in output
    assert code == 75 and "the job has saved" in output and "scontrol requeue 7" in output
