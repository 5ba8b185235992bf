"""Where a bucket's credentials come from, and where they never go. Every server here is on loopback."""

import json
import os
import random
import threading
import traceback
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import relume
from relume._storage import UnreachableError, open_storage
from tests.support.command import contents, relume_, save_alone

pytestmark = pytest.mark.slow
KEYS = "aws_access_key_id = dummy-user\naws_secret_access_key = dummy-password\n"
SECRET = "hunter2"


@pytest.fixture
def server(monkeypatch):
    """Every cloud's endpoint. It gives out a token, refuses all else, and keeps what it was asked in `.asked`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            served.asked.append(f"{self.path} {self.headers.get('Authorization')}")
            body = b'{"access_token": "from-login", "expires_in": 3600}' if self.path == "/token" else b""
            self.send_response(200 if body else 403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_POST = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.asked, served.url = [], f"http://127.0.0.1:{served.server_port}"
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name in ("AWS_ENDPOINT", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"):
            monkeypatch.setenv(name, served.url)
            monkeypatch.setenv(f"{name.partition('_')[0]}_ALLOW_HTTP", "true")
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "dummy")
        monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "AzureCliCredential")
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.fixture
def aws(tmp_path, monkeypatch):
    """An empty ~/.aws."""
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.delenv(name)
    (tmp_path / ".aws").mkdir()
    return tmp_path / ".aws"


@pytest.mark.parametrize("way", ["keys", "process"])
def test_a_profile_is_all_that_a_job_needs(tmp_path, s3, aws, monkeypatch, way):
    for name in s3.environment:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("AWS_PROXY_URL", "http://127.0.0.1:9")  # were the profile's endpoint missed, nothing would leave
    monkeypatch.setenv("AWS_PROXY_EXCLUDES", "127.0.0.1")
    endpoint = f"endpoint_url = http://{s3.address}\n"
    if way == "keys":
        (aws / "config").write_text(f"[profile lab]\n{endpoint}")
        (aws / "credentials").write_text(f"[lab]\n{KEYS}")
    else:
        (aws / "out").write_text('{"Version": 1, "AccessKeyId": "dummy-user", "SecretAccessKey": "dummy-password"}')
        profile = f"[profile lab]\ncredential_process = cat {aws}/out\nservices = own\n"
        (aws / "config").write_text(f"{profile}[services own]\ns3 =\n  {endpoint}")
    before = random.getstate()
    with relume.Checkpointer(tmp_path / "run", archive=s3.url, timeout=20) as ckpt:
        ckpt.track(state={"large": bytes(9 << 20)})
        ckpt.save(3)
    assert relume.open(s3.url).step == 3 and random.getstate() == before


def test_the_environment_comes_before_the_profile(server, aws, monkeypatch):
    (aws / "config").write_text(f"[default]\nregion = eu-west-1\nendpoint_url = http://127.0.0.1:9\n{KEYS}")
    given = {"AWS_ACCESS_KEY_ID": "other", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_REGION": "sa-east-1"}
    for variables, key, region in [({}, "dummy-user", "eu-west-1"), (given, "other", "sa-east-1")]:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(UnreachableError):
            open_storage("s3://bucket/run", timeout_s=4).list("commits")
        assert f"Credential={key}/" in server.asked[-1] and f"/{region}/s3/" in server.asked[-1]


@pytest.mark.parametrize(
    ("scheme", "advice"), [("s3", "AWS_PROFILE.*AWS_ACCESS_KEY_ID"), ("gs", "gcloud auth"), ("az", "az login")]
)
def test_no_credentials_is_an_error_that_names_the_way_out(tmp_path, server, monkeypatch, scheme, advice):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(relume.CheckpointError, match=f"found no credentials.*{advice}"):
        relume.Checkpointer(tmp_path, archive=f"{scheme}://bucket/run").resume()
    assert not server.asked


def test_a_silent_metadata_service_is_not_waited_for_and_a_later_login_counts(server, aws, monkeypatch):
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.url)
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    bucket = open_storage("s3://bucket/run")
    with pytest.raises(UnreachableError, match="found no credentials"):
        bucket.list("commits")
    assert 1 <= len(server.asked) <= 2 and all(each.startswith("/latest/") for each in server.asked)
    (aws / "credentials").write_text(f"[default]\n{KEYS}")
    with pytest.raises(UnreachableError, match="403"):
        bucket.list("commits")
    assert "Credential=dummy-user/" in server.asked[-1]


def test_credentials_that_cannot_be_renewed_are_an_outage_that_passes(server, aws):
    def issue(key):
        expiry = (datetime.now(timezone.utc) + timedelta(minutes=1)).isoformat()
        (aws / "out").write_text(
            json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": "x", "Expiration": expiry})
        )

    (aws / "config").write_text(f"[default]\ncredential_process = cat {aws}/out\n")
    issue("first")
    bucket = open_storage("s3://bucket/run")
    bucket._credentials.check()
    (aws / "out").unlink()
    with pytest.raises(UnreachableError, match="No such file"):
        bucket.list("commits")
    issue("second")
    with pytest.raises(UnreachableError, match="403"):
        bucket.list("commits")
    assert "Credential=second/" in server.asked[-1]


def test_a_profile_that_is_not_there_is_named(server, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(relume.CheckpointError, match=r"profile \(absent\)"):
        open_storage("s3://bucket/run")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_clouds_logins_are_used(tmp_path, server, monkeypatch, scheme):
    (tmp_path / "subject").write_text("dummy")
    login = {"type": "external_account", "audience": "dummy", "subject_token_type": "dummy"}
    login |= {"token_url": f"{server.url}/token", "credential_source": {"file": str(tmp_path / "subject")}}
    (tmp_path / "login.json").write_text(json.dumps(login))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "dummy")
    (tmp_path / "az").write_text("""#!/bin/sh\necho '{"accessToken": "from-login", "expires_on": 4000000000}'\n""")
    (tmp_path / "az").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(UnreachableError, match="403"):
        open_storage(f"{scheme}://bucket/run").list("commits")
    assert server.asked[-1].endswith("Bearer from-login")


@pytest.mark.parametrize(
    "form", [f"s3://me:{SECRET}@{{}}", f"s3://{SECRET}@{{}}", f"s3://me:a/{SECRET}+#?@{{}}", f"s3://{{}}?sig={SECRET}"]
)
def test_a_secret_in_a_url_goes_nowhere(tmp_path, s3, capfd, form):
    plain, events = f"{s3.url}/run@2", []
    url = form.format(plain.removeprefix("s3://"))
    with relume.Checkpointer(tmp_path / "run", archive=url, on_event=events.append) as ckpt:
        ckpt.track(state={"a": 1})
        ckpt.save(1)
    with relume.Checkpointer(tmp_path / "next", on_event=events.append) as ckpt:
        ckpt.track(state={"a": 0})
        assert ckpt.resume(init_from=url) == 1
    assert open_storage(url).location == plain
    said = [events, relume.open(url), capfd.readouterr(), contents(tmp_path)]
    for words in (["ls", url, "--json"], ["repair", url], ["verify", tmp_path / "run", f"--archive={url}"], [url]):
        said.append(relume_(*words, code=None))
    said.append(relume_("export", save_alone(tmp_path / "other", a=np.ones(1)), f"-o{url}"))
    assert SECRET not in repr(said)


def test_a_secret_is_in_no_error_nor_in_those_behind_it(tmp_path, server, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    monkeypatch.setenv("AWS_ENDPOINT", f"http://me:{SECRET}@127.0.0.1:9")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", "http://127.0.0.1:9")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", f"sv=1&sig={SECRET}")
    urls = [f"{scheme}://me:{SECRET}@bucket/run" for scheme in ("s3", "az", "https")]
    for url in (*urls, f"s3://me:{SECRET}@[/run", Path(urls[0])):
        with pytest.raises((relume.CheckpointError, UnreachableError)) as caught:
            open_storage(url, timeout_s=0.4).list("commits")
        assert SECRET not in "".join(traceback.format_exception(caught.value)) + repr(caught.value.__cause__)
