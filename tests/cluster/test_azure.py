"""An az:// archive, on Microsoft's emulator."""

import base64

from tests.cluster.machine import TOOLS, private_machine

AZURITE = TOOLS / "azurite/node_modules/.bin/azurite-blob"
KEY = base64.b64encode(b"a dummy key").decode()
ENDPOINT = "http://127.0.0.1:10000/dummy"
MAKE_CONTAINER = f"""
const {{ ContainerClient, StorageSharedKeyCredential }} = require("{TOOLS}/azurite/node_modules/@azure/storage-blob");
new ContainerClient("{ENDPOINT}/runs", new StorageSharedKeyCredential("dummy", "{KEY}")).createIfNotExists();
"""
JOB = """
import sys, numpy as np, relume
field = np.zeros(3_000_000)  # enough for an upload in parts
with relume.Checkpointer(sys.argv[1], every=1, archive="az://runs/heat") as ckpt:
    ckpt.track(field=field)
    done = ckpt.resume()
    print("resumed", done, (field == done * np.arange(len(field))).all())
    for step in ckpt.steps(done + 4):
        field += np.arange(len(field))
"""


def test_a_run_is_archived_restored_and_verified(tmp_path):
    (tmp_path / "container.js").write_text(MAKE_CONTAINER)
    (tmp_path / "job.py").write_text(JOB)
    with private_machine(tmp_path, AZURITE) as machine:
        machine.environment = {
            "AZURITE_ACCOUNTS": f"dummy:{KEY}",
            "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
            "AZURE_STORAGE_ACCOUNT_KEY": KEY,
            "AZURE_STORAGE_ENDPOINT": ENDPOINT,
            "AZURE_ALLOW_HTTP": "true",
        }
        machine.serve(f"{AZURITE} --blobHost 127.0.0.1 --disableTelemetry --inMemoryPersistence --skipApiVersionCheck")
        machine.wait_until("echo > /dev/tcp/127.0.0.1/10000; node container.js")
        assert "resumed 0 True" in machine.run("python job.py first-disk")
        assert "resumed 4 True" in machine.run("python job.py second-disk")
        assert "No damage" in machine.run("relume verify az://runs/heat")
        assert "would take step 8" in machine.run("relume ls az://runs/heat")
