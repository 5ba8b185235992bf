"""import, from files that hold more than tensors, and from those of old releases."""

import argparse
import collections
import datetime
import io
import json
import pickle
import random
import struct
import sys
import tarfile
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat

import relume
from tests.support.command import flip, relume_

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Outer:
    class Unknown:
        pass


class Table(dict):
    pass


def imported(source, *arguments):
    """The new checkpoint, and the notes."""
    notes = relume_("import", source, run := f"{source}-run", "--json", *arguments).json["notes"]
    return relume.open(run), " ".join(notes)


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.contiguous().reshape(-1).view(torch.uint8).tolist()


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_gives_its_data_and_names_the_rest(tmp_path, protocol, is_zip):
    model = nn.Linear(3, 2).bfloat16()
    plain = {
        "path": Path("runs/a"),
        "when": datetime.datetime(2020, 1, 2, 3),
        "seen": {1, 2},
        "data": b"\xff\0",
        "recent": collections.deque([1], 3),
        "score": np.float32(0.25),
        "dtype": torch.float16,
    }
    arrays = [
        np.arange(6).reshape(2, 3).T,
        np.array(["ab"]),
        np.ones(2, ">f4"),
        np.ones(1, "i2,f8"),
        np.ones(1, "M8[s]"),
    ]
    saved = {
        "model": model.state_dict(),
        "step": np.int64(9),
        "best": np.mean([0.5, 1.0]),
        "args": argparse.Namespace(lr=0.1),
        "numpy_state": np.random.get_state(),
        "things": {"plain": plain, "arrays": arrays, "table": Table(a=1), "odd": [Outer.Unknown(), 2], "call": print},
    }
    torch.save(saved, tmp_path / "last.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    found, notes = imported(tmp_path / "last.pt")
    assert (found.step, found.metrics["best"], list(found)) == (9, 0.75, ["model", "things"])
    assert bits(found["model"]["weight"]) == bits(model.weight.detach())
    things = found["things"]
    assert [(each.dtype, each.tolist()) for each in things.pop("arrays")] == [
        (each.dtype, each.tolist()) for each in arrays
    ]
    assert things == {"plain": plain, "table": {"a": 1}, "odd": [None, 2]}
    assert all(each in notes for each in ("things/odd/0 (", "Outer.Unknown)", "things/call", "args, numpy_state"))


def test_arguments_and_generators_can_be_taken(tmp_path):
    generators = [
        np.random.default_rng(1),
        np.random.RandomState(2),
        random.Random(3),
        torch.Generator().manual_seed(4),
    ]
    saved = {"args": argparse.Namespace(lr=0.1), "state": random.getstate(), "generators": generators, "other": [1]}
    torch.save(saved, tmp_path / "last.pt")
    found, notes = imported(tmp_path / "last.pt", *(f"--take={each}={each}" for each in list(saved)[:3]))
    assert (found["args"], tuple(found["state"])) == ({"lr": 0.1}, random.getstate())
    *others, last = found["generators"]
    assert [each.random() for each in others] == [each.random() for each in generators[:3]]
    assert torch.equal(last.get_state(), generators[3].get_state())
    assert "Not taken: other." in notes


def test_omegaconf_is_read_without_its_library(tmp_path, monkeypatch):
    library = types.ModuleType("omegaconf.nodes")
    library.Node = type("Node", (), {"__module__": library.__name__})
    monkeypatch.setitem(sys.modules, "omegaconf", library)
    monkeypatch.setitem(sys.modules, library.__name__, library)
    config, rate = library.Node(), library.Node()
    vars(rate).update(_val=0.1, _parent=config)
    vars(config).update(_content={"rate": rate}, _parent=None)
    torch.save({"config": config}, tmp_path / "last.pt")
    assert imported(tmp_path / "last.pt", "--take", "config=config")[0]["config"] == {"rate": 0.1}


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_a_module_that_was_pickled_whole(tmp_path, save):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    save(model, tmp_path / "whole.pt")
    torch.testing.assert_close(imported(tmp_path / "whole.pt")[0]["model"], model.state_dict(), rtol=0, atol=0)


def test_unusual_tensors_and_containers(tmp_path):
    tagged, turned = torch.ones(2), torch.tensor([1 + 2j]).conj()
    tagged.note = "kept"
    loop = []
    loop.append(loop)
    values = [tagged, turned, torch.eye(2).to_sparse(), torch.empty(2, device="meta"), loop]
    torch.save((values, 7), tmp_path / "last.pt")
    found, notes = imported(tmp_path / "last.pt")
    assert [each.to_dense().tolist() for each in found["0"][:3]] == [[1, 1], [1 - 2j], [[1, 0], [0, 1]]]
    assert "0/3 (a meta tensor, with no values), 0/4/0 (it contains itself)" in notes


def test_the_tar_files_of_the_first_releases(tmp_path):
    def dumps(value):
        return pickle.dumps(value, 2)

    storage = b"\x80\x02K\x01U\x03cpuctorch\nFloatStorage\n\x87." + struct.pack("<q6f", 6, *range(6))
    tensor = b"\x80\x02K\x02K\x01ctorch\nFloatTensor\n\x87." + struct.pack("<i4x5q", 2, 2, 2, 1, 2, 1)
    parameter = b"ctorch.nn.parameter\nParameter\n)R(U\x012QNN\x88\x89tb"
    parts = {
        "storages": dumps(1) + storage + dumps([]),
        "tensors": dumps(1) + tensor,
        "pickle": b"\x80\x02}U\x06weight" + parameter + b"s.",
    }
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        for name, data in parts.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    assert imported(tmp_path / "old.pth")[0]["model"]["weight"].tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "NAdam", "RMSprop", "Adagrad", "ASGD", "Adamax", "SGD"])
def test_an_old_releases_optimizer_takes_its_steps(tmp_path, kind):
    def build():
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        return model, getattr(torch.optim, kind)(model.parameters(), lr=0.5)

    def step(model, optimizer):
        model(torch.ones(2)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model.weight.tolist()

    step(*(old := build()))
    saved = old[1].state_dict()
    # Those went by addresses, counted in plain numbers, and lacked later settings.
    state = {
        1000 - at: {key: each.double() if each.ndim else each.item() for key, each in entry.items()}
        for at, entry in saved["state"].items()
    }
    optimizer = {"state": state, "param_groups": [{"lr": 0.5, "params": [1000, 999]}]}
    torch.save({"model": old[0].state_dict(), "optimizer": optimizer}, tmp_path / "last.pt")
    imported(tmp_path / "last.pt")
    with relume.Checkpointer(tmp_path / "next") as ckpt:
        ckpt.track(**dict(zip(("model", "optimizer"), new := build(), strict=True)))
        ckpt.resume(init_from=tmp_path / "last.pt-run")
    assert step(*new) == step(*old)


def test_an_optimizer_is_imported_whole_or_not_at_all(tmp_path):
    optimizer = {"state": {0: {"moment": Outer()}}, "param_groups": [{"params": [0]}]}
    torch.save({"model": {"weight": torch.ones(1)}, "optimizer": optimizer}, tmp_path / "last.pt")
    found, notes = imported(tmp_path / "last.pt")
    assert list(found) == ["model"]
    assert "optimizer (an optimizer, for its state/0/moment" in notes


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    field, state = np.asfortranarray(np.arange(6.0).reshape(2, 3)), np.random.default_rng(0).bit_generator.state
    save(tmp_path / "last.npz", field=field, none=np.ones((0, 2)), step=9, generator=state, odd=np.array(Outer()))
    found, notes = imported(tmp_path / "last.npz")
    assert (found.step, found["generator"], found["none"].shape) == (9, state, (0, 2))
    found.load_into(field=(live := np.zeros((2, 3))))
    assert np.array_equal(live, field)
    assert "odd (" in notes


def test_every_dtype_of_safetensors(tmp_path):
    names = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2", "complex64", "uint16"]
    data = torch.arange(16, dtype=torch.uint8).reshape(2, 8)
    state = {name: data.clone().view(getattr(torch, name)) for name in names if hasattr(torch, name)}
    save_file(state, tmp_path / "all.safetensors")
    found = imported(tmp_path / "all.safetensors")[0]["model"]
    assert {name: bits(each) for name, each in found.items()} == {name: bits(each) for name, each in state.items()}
    header = json.dumps({"six": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    (tmp_path / "six.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + b"abc")
    found, notes = imported(tmp_path / "six.safetensors")
    assert bytes(found["model"]["six"].tolist()) == b"abc"
    assert "kept as its bytes" in notes


def test_dcp_in_its_safetensors_form(tmp_path):
    state = {"model": {"first": torch.rand(2, 3), "second": torch.rand(2, 3)}, "step": 4}
    writer = dcp.FileSystemWriter(tmp_path / "dcp", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(state, storage_writer=writer)
    found, _ = imported(tmp_path / "dcp")
    assert found.step == 4
    torch.testing.assert_close(dict(found["model"]), state["model"], rtol=0, atol=0)


def test_dcp_shards_for_hugging_face_are_joined(tmp_path):
    whole, folder = torch.rand(2, 4), tmp_path / "shards"
    folder.mkdir()
    for at in range(2):
        metadata = {"DCP_SHARDING_INFO": json.dumps({"weight": {"saved_offsets": [0, 2 * at]}})}
        path = folder / f"shard-0000{at + 1}-model-00001-of-00001.safetensors"
        save_file({"weight": whole[:, 2 * at : 2 * at + 2].contiguous()}, path, metadata)
    assert torch.equal(imported(folder)[0]["model"]["weight"], whole)
    assert "all of DCP's shards" in relume_("import", path, tmp_path / "one", code=2).err


def test_only_a_damaged_file_is_called_so(tmp_path):
    torch.save({"weight": torch.rand(5000)}, tmp_path / "flipped.pt")
    flip(tmp_path / "flipped.pt")
    torch.save({"weight": torch.rand(5000)}, legacy := tmp_path / "cut.pt", _use_new_zipfile_serialization=False)
    legacy.write_bytes(legacy.read_bytes()[:-1])
    torch.save(torch.ones(1), tmp_path / "lone.pt")
    torch.save(Outer(), tmp_path / "object.pt")
    (tmp_path / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, members in {"other.zip": ["notes.txt"], "script.pt": ["a/data.pkl", "a/constants.pkl"]}.items():
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for member in members:
                archive.writestr(member, "")
    damaged = {"flipped.pt": "fails its checksum", "cut.pt": "cut short"}
    sound = {"lone.pt": "lone tensor", "object.pt": "Outer", "pointer.safetensors": "lfs pull", "other.zip": "Unpack"}
    for name, cause in (damaged | sound | {"script.pt": "TorchScript"}).items():
        error = relume_("import", tmp_path / name, tmp_path / "run", code=2).err
        assert (cause in error, "is damaged" in error) == (True, name in damaged), error


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"a.weight": torch.empty(0), "a.calls": torch.ones(1)}, "empty placeholders for model/a.weight"),
        ({"table": torch.empty(0)}, "empty placeholders for model/table"),
        ({"a.weight": torch.empty(2, device="meta"), "a.bias": torch.ones(2)}, "model/a.weight (a meta tensor"),
    ],
)
def test_no_state_is_imported_without_its_tensors(tmp_path, model, cause):
    torch.save({"model": model, "other": {"weight": torch.ones(1), "dummy": torch.empty(0)}}, tmp_path / "last.pt")
    assert cause in relume_("import", tmp_path / "last.pt", tmp_path / "run", code=2).err
    assert not (tmp_path / "run").exists()
    notes = relume_("import", tmp_path / "last.pt", tmp_path / "run", "--take", "other=other").out
    assert "Not taken: model" in notes and "empty in the source: other/dummy" in notes


def test_empty_weights_are_refused_in_any_format(tmp_path):
    save_file({"a.weight": torch.empty(0), "a.calls": torch.ones(1)}, tmp_path / "model.safetensors")
    assert "empty placeholders" in relume_("import", tmp_path, tmp_path / "run", code=2).err
    save_file({}, tmp_path / "model.safetensors")
    assert "no tensors for model" in relume_("import", tmp_path, tmp_path / "run", code=2).err
