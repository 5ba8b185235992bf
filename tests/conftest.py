import logging
import os
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
for _name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
    del os.environ[_name]  # the allocation that the tests may run in is none of their business
for _name in [
    name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "GCE_", "MSI_", "IDENTITY_"))
]:
    del os.environ[_name]  # nor are the user's clouds
_NOWHERE = "127.0.0.1:9"
_NO_CLOUD = {
    **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull),
    **dict.fromkeys(("CLOUDSDK_CONFIG", "AZURE_CONFIG_DIR"), os.devnull),
    **dict.fromkeys(("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"), "true"),
    **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), _NOWHERE),
    **dict.fromkeys(("AWS_METADATA_ENDPOINT", "AZURE_POD_IDENTITY_AUTHORITY_HOST"), f"http://{_NOWHERE}"),
}
"""No library finds a login, or asks a metadata service."""
os.environ.update(_NO_CLOUD)


@pytest.fixture(autouse=True)
def _close_checkpointers():
    yield
    from relume._engine.runtime import Runtime

    for each in list(Runtime.jobs.values()):
        each.end(KeyboardInterrupt())


@pytest.fixture(autouse=True)
def _keep_the_log_level():
    yield
    logging.getLogger("relume").setLevel(logging.INFO)


class S3Server:
    """MinIO on a loopback port, with one bucket."""

    def __init__(self, folder):
        (folder / "runs").mkdir()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self._folder = folder
        self.environment = {
            "AWS_ENDPOINT": f"http://{self.address}",
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy-user",
            "AWS_SECRET_ACCESS_KEY": "dummy-password",
        }
        self._process = None

    def start(self):
        if self._process is not None:
            return
        settings = {"MINIO_ROOT_USER": "dummy-user", "MINIO_ROOT_PASSWORD": "dummy-password"}
        settings |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
        command = ["minio", "server", "--quiet", "--address", self.address, str(self._folder)]
        self._process = subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(2400):
            try:
                opener.open(f"http://{self.address}/minio/health/cluster", timeout=5).close()
                return
            except OSError:
                assert self._process.poll() is None, "minio did not start"
                time.sleep(0.05)
        raise TimeoutError("minio did not become ready")

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None


@pytest.fixture(scope="session")
def _s3_server(tmp_path_factory):
    if shutil.which("minio") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no `minio` on PATH; `make test` installs it")
    server = S3Server(tmp_path_factory.mktemp("minio"))
    yield server
    server.stop()


@pytest.fixture
def s3(_s3_server, monkeypatch):
    """A running server, the environment for it, and in `.url` a prefix of this test's own."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in _s3_server.environment.items():
        monkeypatch.setenv(name, value)
    _s3_server.start()
    _s3_server.url = f"s3://runs/{os.urandom(4).hex()}"
    return _s3_server
