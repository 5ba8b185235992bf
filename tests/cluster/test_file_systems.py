"""Network file systems, with a client and so a cache for each rank, and another for the command."""

import json
import os
import re

import pytest

from tests.cluster.machine import ADDRESS, private_machine
from tests.launch import jobs
from tests.launch.programs.state import State
from tests.support.processes import ROOT

CLIENTS = 4
SERVERS = {
    "moosefs": (
        ["mfsmaster", "mfsmount"],
        f"""
        mkdir master chunks disk; printf 'MFSM NEW' > master/metadata.mfs
        echo '* / rw,alldirs,admin,maproot=0:0' > exports; echo $PWD/disk > disks
        common='WORKING_USER=root WORKING_GROUP=root NICE_LEVEL=0'
        printf '%s\\n' $common DATA_PATH=$PWD/master EXPORTS_FILENAME=$PWD/exports > master.cfg
        printf '%s\\n' $common DATA_PATH=$PWD/chunks HDD_CONF_FILENAME=$PWD/disks MASTER_HOST={ADDRESS} > chunks.cfg
        mfsmaster -c master.cfg; mfschunkserver -f -c chunks.cfg
        """,
        f"mfsmount $client -H {ADDRESS} -o mfsnice=0",
    ),
    "sshfs": (
        ["sshfs", "socat"],
        "mkdir export; socat TCP-LISTEN:2222,bind=127.0.0.1,fork,nodelay EXEC:/usr/lib/openssh/sftp-server",
        "sshfs -o directport=2222 127.0.0.1:$PWD/export $client",
    ),
    "s3fs": (
        ["s3fs", "minio"],
        "mkdir -p minio/bucket; MINIO_ROOT_USER=dummy MINIO_ROOT_PASSWORD=dummydummy MINIO_BROWSER=off "
        "MINIO_UPDATE=off minio server --quiet --address 127.0.0.1:9000 minio",
        "echo > /dev/tcp/127.0.0.1/9000; AWSACCESSKEYID=dummy AWSSECRETACCESSKEY=dummydummy "
        "s3fs bucket $client -o url=http://127.0.0.1:9000,use_path_request_style,tmpdir=$PWD",
    ),
}


class Clients:
    def __init__(self, machine):
        self.machine = machine
        self.shared = machine.folder / "shared"

    def _as(self, client, command):
        """One path for all, and another client behind it."""
        inside = f'mount --bind {self.machine.folder}/client{client} {self.shared}; RELUME_NODE=node{client} exec "$@"'
        return f"unshare --mount sh -ec '{inside}' sh {command}"

    def job(self, clients, folder, total, **options):
        arguments = jobs.module_arguments("disks.go_on", folder, total, options)
        program = " ".join(["python", *(f"'{each}'" for each in arguments)])
        return self.machine.job("mpiexec " + " : ".join(f"-n 1 {self._as(each, program)}" for each in clients), ROOT)

    def finish(self, clients, folder, total, **options):
        """Runs a job to the right state. Returns the step that it resumed."""
        with self.job(clients, folder, total, **options) as job:
            assert job.finish() == 0, job.output
        size, done = len(clients), job.said("done")
        assert [each["digest"] for each in done] == [State(rank, size).at(total).digest() for rank in range(size)]
        return done[0]["first"]

    def watch(self, folder, rounds):
        """What the command says again and again, from a client of its own."""
        with self.machine.job(self._as(3, f"python -m tests.cluster.watcher {folder} {rounds}"), ROOT) as job:
            assert job.finish() == 0, job.output
        return [json.loads(line) for line in job.output.splitlines()]


@pytest.fixture(scope="module", params=SERVERS)
def clients(request, tmp_path_factory):
    programs, server, mount = SERVERS[request.param]
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs the right to use /dev/fuse")
    with private_machine(tmp_path_factory.mktemp(request.param), *programs) as machine:
        machine.environment = jobs.ENVIRONMENT
        machine.serve(server)
        for client in range(CLIENTS):
            machine.wait_until(
                f"client=client{client}; mkdir -p shared $client; mountpoint -q $client || "
                f"( {mount} ) &> mount.log; mountpoint -q $client; echo works > $client/test{client}"
            )
        yield Clients(machine)


def test_a_run_goes_on_whichever_client_each_rank_has(clients):
    folder = clients.shared / "run"
    assert clients.finish([0, 1, 2], folder, 3) == 0
    assert clients.finish([1, 2, 3], folder, 6) == 3
    assert clients.finish([0, 3, 1], folder, 8) == 6


def test_an_archive_makes_up_for_every_disk(clients, tmp_path):
    archive = clients.shared / "archive"
    assert clients.finish([0, 1, 2], tmp_path / "a" / "{node}", 3, archive=archive) == 0
    assert clients.finish([1, 2, 3], tmp_path / "b" / "{node}", 6, archive=archive) == 3
    assert clients.finish([0, 3, 1], tmp_path / "c" / "{node}", 8, archive=archive) == 6


def test_the_command_beside_a_live_job_and_then_a_second_job(clients):
    folder = clients.shared / "live"
    with clients.job([0, 1], folder, 10**9) as first:
        first.expect("line", text="saved step 3 ")
        answers = clients.watch(folder, 15)
        assert len(answers) == 30
        for verb, code, output in answers:
            assert code == 0 and re.search(r"\b(complete|sound)\b", output), f"{verb} ended with {code}:\n{output}"
            assert not re.search("(?<!may be )lost|missing", output), output

        with clients.job([2, 3], folder, 10**9) as second:
            # Where locks reach, the second job is refused. Where they don't, it may take over instead.
            loser = jobs.first_to_end(first, second)
            # A cached listing may also lag behind the first job's rotation, and a start refuses to go by that.
            reasons = ["another live job", "a later start of this run has claimed"]
            reasons += ["listing is out of date"] * (loser is second)
            assert any(each in loser.output for each in reasons), loser.output
            winner = first if loser is second else second
            winner.expect("line", count=winner.output.count("saved step") + 3, text="saved step")
