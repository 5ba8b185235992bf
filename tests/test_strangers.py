"""Files from strangers: their checksums are valid, and nothing else about them is to be trusted."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import relume
from relume._format.document import VERSION
from tests.support import forgery
from tests.support.forgery import forge_document, forge_manifest

pytestmark = pytest.mark.filterwarnings("ignore::relume.CheckpointWarning")
RECORD, NOTE, GUARD = "commits/*.json", "notes/*.json", "data/*/guard-*.json"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for size in (1, 3):
        forgery.make_run(folder / str(size), size)
    return folder


@pytest.fixture
def run(originals, tmp_path):
    return shutil.copytree(originals / "1", tmp_path / "run")


@pytest.fixture
def guarded(originals, tmp_path):
    return shutil.copytree(originals / "3", tmp_path / "guarded")


def _contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "relume.lock")
    return {path: path.read_bytes() for path in files}


def _setting(*path, to):
    def change(node):
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = to

    return change


def _refused(folder, message, readers=(forgery.read_all, forgery.resume), most_bytes=32 << 20):
    tracemalloc.start()
    try:
        for reader in readers:
            with pytest.raises(relume.CheckpointError, match=message):
                reader(folder)
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_fuzzed_files_give_a_result_or_a_checkpoint_error(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.forgery", str(tmp_path), "200"],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"MALLOC_ARENA_MAX": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout)["counts"]
    for target in ("manifest", "commits/*", "data/*/guard-*"):
        assert counts[f"{target} read"] and counts[f"{target} refused"]
    assert counts["notes/* read"]


def test_a_forgery_that_changes_nothing_is_read(guarded):
    forge_manifest(guarded, lambda fields: None)
    for pattern in (NOTE, GUARD):
        forge_document(guarded, pattern, lambda fields: None)
    assert forgery.read_all(guarded)["rows"].tolist() == [[1, 1]] * 60
    assert forgery.resume(guarded) == 1


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("ranks", 0, 0, 0), "../outside.safetensors", "a file name is malformed"),
        (("ranks", 0, 0, 0), "/outside.safetensors", "a file name is malformed"),
        (("ranks", 0, 0, 1), 1 << 30, "a header's size"),
        (("ranks", 0, 0, 2), (1 << 42) + 1, f"a file's size is not a whole number from 8 to {1 << 42}"),
        (("ranks", 0, 0, 2), 1 << 42, "fails its checksum"),
        (("ranks", 0, 0, slice(2, 4)), [1 << 40, (1 << 30) + 1], f"a manifest's size .* to {1 << 30}"),
        (("ranks",), [], "the number of ranks"),
        (("step",), 1 << 63, "step is not a whole number"),
        (("tag",), "x" * 201, "tag is malformed"),
        (("created",), float("inf"), "time is out of range"),
    ],
)
def test_a_record_past_a_limit_is_refused(run, path, value, message):
    forge_document(run, RECORD, _setting(*path, to=value))
    _refused(run, message)


def test_too_many_ranks_are_refused_before_they_are_looked_at(run):
    forge_document(run, RECORD, _setting("ranks", to=[0] * ((1 << 20) + 1)))
    _refused(run, f"the number of ranks is not a whole number from 1 to {1 << 20}", [relume.open])


def test_a_huge_document_is_not_read_to_its_end(run):
    os.truncate(max(run.glob(RECORD)), 1 << 34)
    _refused(run, "larger than the limit of 64 MiB", [relume.open], most_bytes=256 << 20)


@pytest.mark.parametrize("forge", [forge_manifest, lambda folder, change: forge_document(folder, RECORD, change)])
@pytest.mark.parametrize("value", ["[" * 200_000 + "]" * 200_000, "[" * 500 + "]" * 500], ids=["200000", "500"])
def test_deep_nesting_is_refused(run, forge, value):
    def change(fields):
        fields.pop("checksum", None)
        fields.get("skeletons", fields.get("metrics"))["stats"] = "here"
        return json.dumps(fields).replace('"here"', value)

    forge(run, change)
    _refused(run, "not valid JSON|nested too deeply|a metric is not")


@pytest.mark.parametrize(
    ("place", "value"),
    [((1, 0), 17), ((1, 1), 33), ((1, 2), 31), ((2,), (1 << 20) + 64), ((2,), 0), ((0,), "../x"), ((3, 0, 0), "../x")],
)
def test_a_guard_past_a_limit_is_not_used(guarded, place, value):
    max(guarded.glob("data/*/*.safetensors")).unlink()
    assert forgery.read_all(guarded)["rows"].shape == (60, 2)
    forge_document(guarded, GUARD, _setting("communities", 0, *place, to=value))
    _refused(guarded, "missing")


def _array(**changes):
    node = {"type": "array", "key": "x", "library": "numpy", "dtype": "uint8", "item_bytes": 1, "shape": [1]}
    return _setting(
        "skeletons", "stats", to={"type": "dict", "kind": "dict", "keys": ["x"], "values": [node | changes]}
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_array(shape=[1] * 33), "at most 32 numbers"),
        (_array(shape=[-1]), "out of range"),
        (_array(shape=[1 << 40, 1 << 40]), "out of range"),
        (_array(shape=[1 << 30]), "larger than the whole checkpoint"),
        (_array(dtype="object", item_bytes=8), "Python objects"),
        (_array(dtype="V100000000"), "malformed"),
        (_array(library="buffer", item_bytes=0, shape=[1 << 27]), "malformed"),
        (_array(), "is not whole"),
        (_setting("pieces", "main", 0, 3, to=[1 << 40, 2]), "do not fill"),
        (_setting("pieces", "../outside", to=[]), "a file that the record does not name"),
    ],
)
def test_a_manifest_past_a_limit_is_refused_before_memory_is_taken(run, change, message):
    forge_manifest(run, change)
    _refused(run, message)


def test_a_file_that_is_not_there_does_not_vouch_for_a_large_array(run):
    def add_file(record):
        name = record["ranks"][0][0][0].replace("main", "large0")
        record["ranks"][0].append([name, 8, 1 << 40, 0, "0" * 32])

    forge_manifest(run, _array(library="buffer", shape=[1 << 27]))
    forge_document(run, RECORD, add_file)
    _refused(run, "missing|malformed")


def test_an_array_cut_along_many_axes_is_refused(run):
    axes = 18  # checking such a tiling takes 2 ** axes steps for each piece

    def change(fields):
        _array(shape=[2] * axes)(fields)
        for axis in range(axes):
            offset = [1] * axis + [0] * (axes - axis)
            fields["pieces"]["main"].append(["x", 0, offset, [1] * (axis + 1) + [2] * (axes - axis - 1), 1])
        fields["pieces"]["main"].append(["x", 0, [1] * axes, [1] * axes, 1])

    forge_manifest(run, change, more_data=bytes(1 << axes))
    _refused(run, "cut along more than 8 axes")


def test_a_class_named_by_a_file_is_not_imported(run, tmp_path, monkeypatch):
    (tmp_path / "bait.py").write_text("import enum\nclass Bait(enum.Enum):\n    A = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    node = {"type": "enum", "class": ["bait", "Bait"], "text": "A"}
    forge_manifest(run, _setting("skeletons", "stats", "values", 0, to=node))
    _refused(run, "define or import that class first")
    assert "bait" not in sys.modules


@pytest.mark.parametrize("name", ["relume.lock", "relume-events.jsonl"])
def test_nothing_is_written_through_a_link(run, tmp_path, name):
    (tmp_path / "outside").write_text("mine")
    (run / name).unlink()
    (run / name).symlink_to(tmp_path / "outside")
    if name == "relume.lock":
        _refused(run, "relume.lock", [forgery.resume])
    else:
        assert forgery.resume(run) == 1
    assert (tmp_path / "outside").read_text() == "mine"


@pytest.mark.parametrize("pattern", [RECORD, "data/*/*.safetensors"])
def test_a_pipe_in_place_of_a_file_hangs_nothing(run, pattern):
    path = max(run.glob(pattern))
    path.unlink()
    os.mkfifo(path)
    _refused(run, None)


def test_a_run_that_is_out_of_attempt_numbers_refuses_to_save(run):
    (run / "attempts" / f"999999-{'0' * 16}").touch()
    with pytest.raises(relume.CheckpointError, match="limit of 999999 starts"), forgery.checkpointer(run) as ckpt:
        ckpt.track(**forgery.state())
        ckpt.resume()
        ckpt.save(2)
    assert relume.open(run).step == 1


@pytest.mark.parametrize("pattern", [RECORD, NOTE, GUARD])
@pytest.mark.parametrize("is_archive", [False, True])
def test_a_newer_format_is_refused_by_name_and_never_pruned(guarded, tmp_path, pattern, is_archive):
    path = forge_document(guarded, pattern, _setting("format", to=VERSION + 1))
    before = _contents(guarded)
    message = f"{path.name} has format version {VERSION + 1}, and this Relume reads up to version {VERSION}"
    _refused(guarded, message, [relume.open, relume.checkpoints])
    place = {"folder": tmp_path / "local", "archive": guarded} if is_archive else {"folder": guarded}
    for call in (lambda ckpt: ckpt.resume(), lambda ckpt: ckpt.save(2)):
        with pytest.raises(relume.CheckpointError, match=message), forgery.checkpointer(keep=1, **place) as ckpt:
            ckpt.track(**forgery.state())
            call(ckpt)
    assert _contents(guarded) == before
