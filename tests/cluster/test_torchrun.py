"""One torchrun agent for each node, all on loopback. A node is killed, and its disk erased."""

import re
import shutil
import socket
from contextlib import ExitStack

import pytest

from tests.launch import jobs
from tests.support.processes import BIN, ROOT, kill_tree


@pytest.mark.parametrize("is_replaced", [True, False], ids=["replaced", "not replaced"])
def test_the_job_resumes_from_parity(tmp_path, is_replaced):
    manual = (ROOT / "docs" / "clusters.md").read_text()
    environment = dict(re.findall(r"export (TORCH\w+)=(\w+)", manual))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def agent(node):
        command = [
            BIN / "torchrun",
            f"--nnodes={3 if is_replaced else '2:3'}",
            *("--nproc-per-node=1", "--max-restarts=10", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"),
            f"--rdzv-conf=is_host={int(node == 'a')},last_call_timeout=5,keep_alive_interval=2",
            *jobs.module_arguments("elastic.run", tmp_path, tmp_path / "lost"),
        ]
        return stack.enter_context(jobs.Job(command, RELUME_NODE=node, **environment))

    with ExitStack() as stack:
        *agents, doomed = map(agent, "abc")
        doomed.expect("running")
        (tmp_path / "lost").touch()
        kill_tree(doomed.process)
        doomed.finish()
        shutil.rmtree(tmp_path / "c")
        agents += [agent("d")] if is_replaced else []
        for each in agents:
            (report,) = each.expect("done")
            assert report["resumed"] >= 3
            assert (report["size"], report["is_right"]) == (len(agents), True)
        assert re.search("resumed step .*source: .*parity", "".join(each.output for each in agents))
