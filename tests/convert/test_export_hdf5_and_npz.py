"""export to HDF5 and to NumPy's format, read back by h5py and NumPy."""

import shutil
import sys
import tracemalloc

import h5py
import ml_dtypes
import numpy as np
import pytest

import relume
from relume._convert import leaves
from relume._storage import open_storage
from tests.support.command import contents, field, flip, make_run, relume_, save_alone
from tests.support.processes import run
from tests.support.ranks import run_ranks

PARTICLE = np.dtype(
    [("id", "i4"), ("at", "f8", (3,)), ("état", "u1"), ("速度", [("x", ">f4"), ("y", "c8")])], align=True
)


@pytest.fixture(params=["h5", "npz"])
def out(request, tmp_path, monkeypatch):
    monkeypatch.setattr(leaves, "WINDOW_BYTES", 1004)  # no multiple of a row
    return tmp_path / "out" / f"state.{request.param}"


def load(path):
    """Every array, with dots in its name."""
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {name.replace("/", "."): file[name][...] for name in names if isinstance(file[name], h5py.Dataset)}


def noise(shape, dtype):
    data = np.random.default_rng(0).bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return np.frombuffer(bytearray(data), dtype).reshape(shape)


def fields_of(array):
    """The bytes, but for padding."""
    return [fields_of(array[name]) for name in array.dtype.names] if array.dtype.names else array.tobytes()


@pytest.mark.parametrize("axis", [0, 1])
def test_shards_are_joined_even_from_parity(tmp_path, out, axis):
    folders = make_run(tmp_path / "run", axis=axis)
    shutil.rmtree(tmp_path / "run/n2")
    facts = relume_("export", folders, "-o", out, "--json").json
    assert (facts["files"], facts["tensors"], facts["left_out"]) == ([out.name], 2, [])
    assert np.array_equal(load(out)["field"], field(2)) and load(out)["stats.seen"] == 20
    assert "--force" in relume_("export", folders, "-o", out, code=2).err
    relume_("export", folders, "-o", out, "--force", "--step", 1, "--skip", "stats")
    assert load(out).keys() == {"field"} and np.array_equal(load(out)["field"], field(1))
    assert list(contents(out.parent)) == [out.name]


def test_arrays_keep_their_dtype_shape_and_bits(tmp_path, out):
    state = {kind: noise((7, 3, 31), kind) for kind in ("i1", "u8", ">i4", "f2", ">f8", "c16", "V5")} | {
        "flags": np.arange(2000) % 3 == 0,
        "long": np.arange(100, dtype=np.longdouble).view("u1").view(np.longdouble),
        "bytes": np.array([b"a\0b", b"\xff"]),
        "particles": noise((40, 3), PARTICLE),
        "particle": noise((), PARTICLE),
        "no particles": np.zeros(0, PARTICLE),
        "scalar": np.array(-0.0),
        "empty": np.zeros((3, 0), np.float32),
        "columns": np.arange(600).reshape(20, 30).T,
        "température": np.ones(1),
    }
    answer = relume_("export", save_alone(tmp_path / "run", state=state), "--only", "state", "-o", out)
    found = load(out)
    assert found.keys() == state.keys() and not answer.err
    for name, array in state.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert fields_of(found[name]) == fields_of(array), name


def test_plain_values_are_written_where_an_array_holds_them_exactly(tmp_path, out):
    exact = {"t": 0.1, "step": 2**63, "on": True, "z": 1j, "top": float("inf"), "dt": np.float32(0.5)}
    exact |= {"history": [1, 2.5], "shape": (3, 4), "none yet": []}
    others = {"nothing": None, "huge": 2**70, "mixed": [1, "a"], "rounded": [2**60 + 1, 0.5], "holes": [1, None]}
    folder = save_alone(tmp_path / "run", s=exact | others | {"title": "café", "random": np.random.default_rng(0)})
    answer = relume_("export", folder, "--only", "s", "-o", out, "--dtype", "float16", "--json")
    assert answer.json["left_out"] == [f"s/{name}" for name in (*others, "random")]
    found = load(out)
    assert found.pop("title").item() in ("café", "café".encode())
    assert found.keys() == exact.keys()
    assert all(np.array_equal(found[name], value) for name, value in exact.items())


@pytest.mark.parametrize(
    ("kind", "wide"),
    [("bfloat16", "float32"), ("float8_e4m3fn", "float32"), ("float8_e8m0fnu", "float32"), ("int4", "int8")],
)
def test_narrow_dtypes_are_widened_with_no_loss(tmp_path, out, kind, wide):
    dtype = np.dtype(getattr(ml_dtypes, kind))
    every = np.arange(16 if kind == "int4" else 256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    answer = relume_("export", save_alone(tmp_path / "run", w=every), "-o", out)
    assert f"no {kind}, so {wide} holds the same values in w" in answer.err
    with np.errstate(invalid="ignore"):
        assert load(out)["w"].dtype == wide
        assert np.array_equal(load(out)["w"], every.astype(np.float64), equal_nan=True)


@pytest.mark.slow
def test_a_dtype_that_only_torch_has_keeps_its_bits(tmp_path, out):
    import torch

    folder = save_alone(tmp_path / "run", w=torch.arange(9, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    assert "uint8 holds its bits" in relume_("export", folder, "-o", out).err
    assert load(out)["w"].tolist() == list(range(9))


def test_times_and_text(tmp_path, out):
    when = np.array(["2026-01-02T03:04", "NaT"] * 200, "M8[m]")
    words = np.array(["", "naïve", "😀😀😀😀😀", "a\0b"] * 100)
    rows = np.zeros(400, [("when", when.dtype), ("names", words.dtype, (2,)), ("inner", [("wait", ">m8[s]")])])
    rows["when"], rows["names"], rows["inner"]["wait"] = when, words[:, None], 5
    state = {"when": when, "words": words, "rows": rows}
    relume_("export", save_alone(tmp_path / "run", 7, **state), "-o", out)
    if out.suffix == ".npz":
        assert all(each.dtype == state[name].dtype for name, each in load(out).items())
        assert all(fields_of(load(out)[name]) == fields_of(each) for name, each in state.items())
        return
    with h5py.File(out) as file:
        assert file.attrs["step"] == 7
        assert file["when"][...].view(file["when"].attrs["saved_dtype"]).tobytes() == when.tobytes()
        assert file["words"].asstr()[...].tolist() == words.tolist()
        found = file["rows"][...]
    assert np.array_equal(found["when"], when.view(np.int64)) and (found["inner"]["wait"] == 5).all()
    assert np.array_equal(np.char.decode(found["names"], "utf-8"), rows["names"])


def test_dtype_converts_only_arrays_of_floats(tmp_path, out):
    state = {"huge": np.array([1e30, 1.0]), "brain": np.ones(2, ml_dtypes.bfloat16), "count": np.arange(2)}
    folder = save_alone(tmp_path / "run", **state)
    assert "can't hold bfloat16" in relume_("export", folder, "-o", out, "--dtype", "bfloat16", code=2).err
    assert "became infinite in huge" in relume_("export", folder, "-o", out, "--dtype", "float16").err
    assert {name: each.dtype for name, each in load(out).items()} == {"huge": "f2", "brain": "f2", "count": "i8"}


def test_paths_become_groups(tmp_path):
    folder = save_alone(tmp_path / "run", mesh={"levels": [{"u": np.ones(2)}], "a.b": np.ones(1)})
    relume_("export", folder, "-o", tmp_path / "mesh.HDF5")
    with h5py.File(tmp_path / "mesh.HDF5") as file:
        assert (file["mesh"]["levels"]["0"]["u"].shape, file["mesh/a.b"].shape) == ((2,), (1,))


def test_an_npz_can_be_imported_again(tmp_path):
    folder = save_alone(tmp_path / "run", particles=noise(5, PARTICLE), u=field(1))
    relume_("export", folder, "-o", tmp_path / "state.npz")
    relume_("import", tmp_path / "state.npz", tmp_path / "again")
    relume_("diff", folder, tmp_path / "again")


def test_it_does_not_choose_between_ranks(tmp_path, out):
    def body(group):
        with relume.Checkpointer(tmp_path / "run", group=group) as ckpt:
            ckpt.track(own={"u": np.full(3, group.rank), "rank": group.rank, "t": 0.5})
            ckpt.save(1)

    run_ranks(2, body)
    assert "different values of own/u" in relume_("export", tmp_path / "run", "-o", out, code=2).err
    assert "own/rank" in relume_("export", tmp_path / "run", "-o", out, "--skip", "own/u").out
    relume_("export", tmp_path / "run", "-o", out, "--rank", 1, "--force")
    assert (load(out)["own.u"].tolist(), load(out)["own.rank"]) == ([1, 1, 1], 1)


@pytest.mark.parametrize(
    ("name", "state", "cause"),
    [
        ("a.h5", {"x": np.zeros(2, [])}, "HDF5 can't hold s/x"),
        ("a.npz", {"x": None}, "no array"),
        ("folder.h5", {"x": np.ones(1)}, "is a folder"),
    ],
)
def test_refusals(tmp_path, name, state, cause):
    (tmp_path / "out/folder.h5").mkdir(parents=True)
    folder = save_alone(tmp_path / "run", s=state)
    assert cause in relume_("export", folder, "-o", tmp_path / "out" / name, code=2).err
    assert not contents(tmp_path / "out")


def test_hdf5_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "relume._convert.hdf5", raising=False)
    folder = save_alone(tmp_path / "run", u=np.ones(1))
    assert "pip install '.[hdf5]'" in relume_("export", folder, "-o", tmp_path / "u.h5", code=2).err
    relume_("export", folder, "-o", tmp_path / "u.npz")


@pytest.mark.parametrize("name", ["u.h5", "u.npz"])
def test_a_failure_leaves_the_earlier_file(tmp_path, name):
    folder, out = save_alone(tmp_path / "run", u=np.zeros(10 << 17)), tmp_path / "out" / name
    relume_("export", folder, "-o", out)
    before = contents(out.parent)
    limited = ["sh", "-c", 'ulimit -f 1000; exec "$@"', "sh", sys.executable, "-m", "relume"]
    code, output = run([*limited, "export", folder, "-o", out, "--force"], check=False)
    assert code == 2 and "File too large" in output and name in output and output.count("\n") == 1
    flip(max(folder.rglob("*.safetensors"), key=lambda path: path.stat().st_size))
    relume_("export", folder, "-o", out, "--force", code=3)
    assert contents(out.parent) == before


@pytest.mark.parametrize("name", ["u.h5", "u.npz"])
def test_it_holds_a_window_and_not_the_array(tmp_path, monkeypatch, name):
    monkeypatch.setattr(leaves, "WINDOW_BYTES", 2 << 20)
    folder = save_alone(tmp_path / "run", u=np.ones((2, 6 << 20), np.float32))
    tracemalloc.start()
    try:
        relume_("export", folder, "-o", tmp_path / name)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 16 << 20  # a row is 24 MiB
    assert (load(tmp_path / name)["u"] == 1).all()


@pytest.mark.slow
def test_to_a_bucket(tmp_path, out, s3):
    folder = save_alone(tmp_path / "run", u=field(1))
    relume_("export", folder, "-o", f"{s3.url}/{out.name}")
    assert "--force" in relume_("export", folder, "-o", f"{s3.url}/{out.name}", code=2).err
    (tmp_path / out.name).write_bytes(open_storage(s3.url).read(out.name, 0, 1 << 20))
    assert np.array_equal(load(tmp_path / out.name)["u"], field(1))
