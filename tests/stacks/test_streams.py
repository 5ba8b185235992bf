"""The streams and samplers of real libraries."""

import json
import random
import re
import time
from pathlib import Path

import datasets
import lhotse
import pytest
import torch
import webdataset
from lhotse.dataset import DynamicBucketingSampler

import relume.torch
from tests.support.processes import kill_tree, run, start, torchrun
from tests.torch.streams import assert_resumes, taken

_made = []


def generated(shards):
    for shard in shards:
        for at in range(shard * 100, shard * 100 + 100):
            _made.append(at)
            yield {"n": at}


def from_python(shards=4):
    return datasets.IterableDataset.from_generator(generated, gen_kwargs={"shards": list(range(shards))})


def from_arrow(start=0):
    return datasets.Dataset.from_dict({"n": range(start, start + 400)}).to_iterable_dataset(4)


def noisy(row):
    return {"noise": random.random()}


STREAMS = {
    "python": lambda: from_python().shuffle(seed=1, buffer_size=9).map(noisy),
    "arrow": lambda: from_arrow().shuffle(seed=1, buffer_size=20).with_format("torch"),
    "interleaved": lambda: datasets.interleave_datasets(
        [from_arrow().shuffle(seed=1, buffer_size=10), from_arrow(1000)], [0.7, 0.3], seed=2
    ).shuffle(seed=3, buffer_size=12),
    "joined": lambda: datasets.concatenate_datasets(
        [from_arrow().shuffle(seed=1, buffer_size=8), from_arrow(1000)]
    ).filter(lambda row: row["n"] % 7),
    "batched": lambda: (
        from_python()
        .shuffle(seed=1, buffer_size=8)
        .map(lambda rows: {"n": rows["n"][::-1]}, batched=True, batch_size=6)
        .filter(lambda row: row["n"] % 7)
    ),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", STREAMS)
def test_a_hugging_face_stream_goes_on_exactly_in_its_own_order_and_is_not_read_again(name, workers, capfd):
    batches = assert_resumes(STREAMS[name], 200, [37, 61, 80, 170], num_workers=workers)
    assert not re.search("again|own state", capfd.readouterr().err)
    theirs = taken(torch.utils.data.DataLoader(STREAMS[name](), 4, num_workers=workers), 80)
    assert [each["n"] for each in batches[:80]] == [each["n"] for each in theirs]


@pytest.mark.parametrize(("workers", "resampled"), [(0, False), (2, False), (2, True)])
def test_a_webdataset_that_shuffles_by_the_clock_goes_on_exactly(tmp_path, workers, resampled):
    with webdataset.ShardWriter(f"{tmp_path}/%d.tar", maxcount=15, verbose=0) as writer:
        for at in range(60):
            writer.write({"__key__": str(at), "cls": at})

    def make():
        shards = webdataset.WebDataset(
            f"{tmp_path}/{{0..3}}.tar", shardshuffle=4 * (not resampled), resampled=resampled
        )
        return shards.shuffle(10).decode().map(lambda row: row["cls"] + random.random())

    batches = assert_resumes(make, 30, [3, 14, 22], num_workers=workers)
    assert resampled or sorted(int(at) for each in batches[: 15 + workers // 2] for at in each) == list(range(60))


class Names(torch.utils.data.Dataset):
    def __getitem__(self, cuts):
        return [cut.id for cut in cuts]


def test_lhotses_bucketing_keeps_its_order(tmp_path):
    def sampler():
        cuts = lhotse.CutSet.from_cuts(lhotse.MonoCut(f"c{at}", 0, 1 + at * 7 % 9, 0) for at in range(90))
        return DynamicBucketingSampler(cuts, max_duration=30, num_buckets=3, shuffle=True, buffer_size=40)

    own, expected, seen = sampler(), [], []
    for epoch in range(3):
        own.set_epoch(epoch)
        expected += map(Names().__getitem__, own)
    for total in (5, 14, 31, 40):
        loader = relume.torch.DataLoader(Names(), sampler=sampler(), batch_size=None, num_workers=1)
        with relume.Checkpointer(tmp_path) as ckpt:
            ckpt.track(data=loader)
            batches = loader.cycle()
            seen += [next(batches) for _ in ckpt.steps(total)]
    assert seen == expected[:40]


@pytest.mark.parametrize("kills", [2, pytest.param(10, marks=pytest.mark.soak)])
def test_ranks_with_workers_log_the_same_batches_after_kills(tmp_path, kills):
    command, rng = [*torchrun(2), Path(__file__).with_name("stream_job.py")], random.Random(1)
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    whole.mkdir(), cut.mkdir(), (cut / "log0").touch()
    run(command, whole)
    for rows in sorted(rng.sample(range(1, 200), kills)):
        process, before = start(command, cut), (cut / "log0").stat().st_mtime_ns
        while (cut / "log0").stat().st_mtime_ns == before or (cut / "log0").read_text().count("\n") < rows:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.002)
        time.sleep(rng.random() / 50)
        kill_tree(process)
    assert "Warning" not in run(command, cut)[1]
    logs = [(cut / f"log{rank}").read_text() for rank in (0, 1)]
    assert logs == [(whole / f"log{rank}").read_text() for rank in (0, 1)]
    rows = (line.split(";") for log in logs for line in log.splitlines())
    samples = [at for _, epoch, numbers, _ in rows if epoch == "0" for at in json.loads(numbers)]
    assert len(set(samples)) == len(samples) > 400
