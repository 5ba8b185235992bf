import sys
from types import SimpleNamespace

from relume._state.classes import is_library


def test_a_package_that_pip_has_put_beside_the_program_is_a_library(tmp_path, monkeypatch):
    files = {"vendored": "vendored/__init__.py", "single": "single.py", "own": "own/__init__.py"}
    (tmp_path / "another_name-1.0.dist-info").mkdir()
    (tmp_path / "another_name-1.0.dist-info/RECORD").write_text("vendored/__init__.py,sha256=0,1\nsingle.py,,\n")
    for name, file in files.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=str(tmp_path / file)))
    assert [is_library(f"{name}.inner") for name in files] == [True, True, False]
