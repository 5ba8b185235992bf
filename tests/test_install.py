"""The package as a new user gets it."""

import re
import sys
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

import relume
from tests.support.processes import ROOT, run


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
def test_a_clean_install_runs_the_readme_and_the_command(tmp_path, monkeypatch, source):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # or the checkout could stand in for what is installed
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT])
        (requirement,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        assert "relume/py.typed" in names and any(name.endswith("LICENSE") for name in names)
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"])
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/relume"
    run([sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", requirement])
    assert relume.__version__ in run([command, "--version"])[1]
    assert str(tmp_path / "venv") in run([python, "-c", "import relume; print(relume.__file__)"], tmp_path)[1]
    lacking = {extra: f"import relume.{extra}" for extra in ("torch", "lightning", "transformers", "accelerate")}
    lacking["rs"] = "import relume; relume.Checkpointer('r', redundancy='rs:5+3')"
    lacking["cloud"] = "import relume; relume.open('s3://bucket/run')"
    for extra, statement in lacking.items():
        assert f"pip install '.[{extra}]'" in run([python, "-c", statement], tmp_path, check=False)[1]
    run([sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", "torch==2.13.0"])
    (tmp_path / "first.py").write_text(
        re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    )
    assert "starting from step 0" in run([python, "first.py"], tmp_path)[1]
    assert "resumed step 1000" in run([python, "first.py"], tmp_path)[1]
    assert "No damage" in run([command, "verify", "runs/first"], tmp_path)[1]


@pytest.mark.soak
@pytest.mark.parametrize("requirement", [*map(Requirement, metadata.requires("relume"))], ids=lambda each: each.name)
def test_every_extra_can_be_had_for_the_oldest_python(requirement):
    oldest = metadata.metadata("relume")["Requires-Python"].removeprefix(">=")
    _, listing = run([sys.executable, "-m", "pip", "index", "versions", f"--python-version={oldest}", requirement.name])
    assert list(requirement.specifier.filter(re.search("Available versions: (.*)", listing)[1].split(", ")))
