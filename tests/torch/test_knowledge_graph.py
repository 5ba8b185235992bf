"""examples/knowledge_graph, killed with SIGKILL and run again on as many ranks, or on others."""

import contextlib
import importlib
import io
import json
import os
import re
import shutil
import signal
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

import relume
from relume._storage import open_storage
from tests.support.processes import ROOT, run, start, torch_ranks, torchrun
from tests.support.sharded import assert_same, full

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "knowledge_graph"
UMLS = ROOT.parent / "shared" / "data" / "umls"
needs_umls = pytest.mark.skipif(not UMLS.is_dir(), reason="../shared/data/umls is absent")


def script(name):
    """Only for a process of its own: other examples have modules of the same names."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.path.insert(0, str(EXAMPLE))
    return importlib.import_module(name)


def output_of(name, arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        script(name).main([*map(str, arguments)])
    return output.getvalue()


def die():
    try:
        dist.barrier()
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


def trainer(arguments, fatal_line=None, fatal_step=None):
    """The log, the triples of each step, and this rank's live state at the end."""
    train, batches, state = script("train"), [], {}
    log, train_step, evaluate, sparse_adam = train.log, train.train_step, train.evaluate, train.SparseAdam

    def logging(text):
        log(text)
        if fatal_line and text.startswith(fatal_line):
            die()

    def stepping(model, dense, sparse, triples, negatives):
        batches.append(triples[: len(triples) // 2].tolist())
        if len(batches) == fatal_step:
            die()
        return train_step(model, dense, sparse, triples, negatives)

    def creating(*arguments):
        state["sparse"] = sparse_adam(*arguments)
        return state["sparse"]

    def evaluating(model, graph):
        sparse = state.pop("sparse")
        moments = {"mean": sparse.mean.view(torch.int16), "square": sparse.square.view(torch.int16)}
        tensors = {"rows": model.entities.weight, "relations": full(model.relations.weight), **moments}
        state.update({name: each.numpy() for name, each in tensors.items()}, steps=sparse.steps)
        assert sparse.mean.dtype == sparse.square.dtype == torch.bfloat16
        return evaluate(model, graph)

    train.log, train.train_step, train.evaluate, train.SparseAdam = logging, stepping, evaluating, creating
    return {"log": output_of("train", arguments), "batches": batches, "state": state}


def killed(size, arguments, line=None, step=None):
    with pytest.raises(AssertionError, match=r"exit codes \[-9(, -9)*\]"):
        torch_ranks(size, trainer, arguments, line, step)


def report(folder):
    return json.loads((folder / "report.json").read_text())


def epochs_in(log):
    return [int(number) for number in re.findall(r"^epoch (\d+):", log, re.MULTILINE)]


def assert_same_end(folder, reference):
    found, expected = relume.open(folder), relume.open(reference)
    for name in ("model", "sparse"):
        assert_same(found[name], expected[name], name)
    assert_same(found["dense"]["state"], expected["dense"]["state"])
    assert report(folder) | {"resumed_step": 0} == report(reference)


@needs_umls
@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.soak), 3])
def test_a_killed_run_ends_with_the_bits_of_an_uninterrupted_one(tmp_path, size):
    whole, late, early = (tmp_path / name for name in ("whole", "late", "early"))
    options = ["--data", UMLS, "--epochs", 7, "--batch-size", 768 // size]
    reference = torch_ranks(size, trainer, [whole, *options, "--every-epochs", 7])[0]
    assert epochs_in(reference["log"]) == [1, 2, 3, 4, 5, 6, 7]
    assert report(whole)["test"]["mrr"] >= 0.7
    assert f"filtered test MRR {report(whole)['test']['mrr']:.3f}" in reference["log"]

    killed(size, [late, *options], line="epoch 5:")
    assert not (late / "report.json").exists()
    saved_losses = relume.open(late).describe()["progress"]["losses"]
    if size == 2:
        _, log = run([*torchrun(size), EXAMPLE / "train.py", late, *options], CUDA_VISIBLE_DEVICES="")
    else:
        log = torch_ranks(size, trainer, [late, *options])[0]["log"]
    assert epochs_in(log) == [6, 7]
    assert report(late)["losses"][:5] == saved_losses
    assert_same_end(late, whole)

    options += ["--every-steps", 2, "--every-epochs", 7]
    killed(size, [early, *options], step=6)
    saved_step = relume.open(early).step
    assert saved_step in (2, 4)  # the save of step 4 may have been in flight
    again = torch_ranks(size, trainer, [early, *options])[0]
    assert again["batches"] == reference["batches"][saved_step:]
    assert_same_end(early, whole)


def joined(ranks):
    states = [rank["state"] for rank in ranks]
    table = {name: np.concatenate([each[name] for each in states]) for name in ("rows", "mean", "square")}
    return table | {"relations": states[-1]["relations"], "steps": max(each["steps"] for each in states)}


def test_four_ranks_restore_every_row_and_moment_on_one_three_and_six(tmp_path):
    # Batches so small that some miss a rank's rows, and the ranks' counters drift apart.
    (tmp_path / "train.txt").write_text("".join(f"e{at % 3}\tr{at % 2}\te{(at + 1) % 3}\n" for at in range(40)))
    (tmp_path / "test.txt").write_text("".join(f"e{at}\tr0\tf{at}\n" for at in range(10)))
    options = [tmp_path / "run", "--data", tmp_path, "--epochs", 1, "--batch-size", 1, "--negatives", 1]
    saved = torch_ranks(4, trainer, options)
    metrics = report(tmp_path / "run")["test"]
    assert len({rank["state"]["steps"] for rank in saved}) > 1
    assert joined(saved)["mean"].any()
    for size in (0, 3, 6):
        ranks = torch_ranks(size, trainer, options)
        assert_same(joined(ranks), joined(saved), size)
        assert {rank["state"]["steps"] for rank in ranks} == {joined(saved)["steps"]}
        assert max(len(rank["state"]["rows"]) for rank in ranks) == -(-20 // len(ranks))
        assert report(tmp_path / "run")["test"] == pytest.approx(metrics)


def with_variables(variables, body, *arguments):
    os.environ.update(variables)
    return body(*arguments)


def torch_ranks_in(s3, size, body, *arguments):
    return torch_ranks(size, with_variables, s3.environment, body, *arguments)


def scored(location, step, data):
    return script("follow").raw_mrr(*script("query").load(relume.open(location, step=step), data))


def test_a_run_with_deltas_in_s3_loses_all_disks_and_goes_on_with_three_ranks_while_it_is_followed(tmp_path, s3):
    # Many entities and few triples, so that a step changes few rows.
    (tmp_path / "train.txt").write_text("".join(f"e{at}\tr{at % 2}\te{at + 1}\n" for at in range(24)))
    (tmp_path / "test.txt").write_text("".join(f"e{at}\tr0\tf{at}\n" for at in range(1500)))
    options = [tmp_path / "run", "--data", tmp_path, "--archive", s3.url, "--batch-size", 4, "--negatives", 4]
    follower = start([sys.executable, EXAMPLE / "follow.py", s3.url, "--data", tmp_path], CUDA_VISIBLE_DEVICES="")
    try:
        saved = torch_ranks_in(s3, 2, trainer, [*options, "--epochs", 3])
        assert [name for name in open_storage(s3.url).list("data", bool) if ".delta-" in name]
        shutil.rmtree(tmp_path / "run")
        assert_same(joined(torch_ranks_in(s3, 3, trainer, [*options, "--epochs", 3])), joined(saved))
        assert (report(tmp_path / "run")["resumed_step"], report(tmp_path / "run")["ranks"]) == (9, 3)
        assert epochs_in(torch_ranks_in(s3, 3, trainer, [*options, "--epochs", 5])[0]["log"]) == [4, 5]
        last = next(line for line in follower.stdout if not line.startswith("step ") or "step 13:" in line)
    finally:
        follower.kill()
        follower.communicate()
    assert last == f"step 13: raw test MRR {torch_ranks(0, scored, tmp_path / 'run', 13, tmp_path)[0]:.6f}\n"


def plain_answers(folder):
    """Filtered MRR, computed the slow way from the plain model's lists of answers."""
    graph, checkpoint = script("graph").generate_graph(50), relume.open(folder)
    model = script("model").ComplEx(50, len(graph.relations), 32)
    checkpoint.load_into(model=model)
    known = set(map(tuple, graph.both_ways(torch.cat([graph.train, graph.valid, graph.test])).tolist()))
    ranks = []
    for head, relation, tail in graph.both_ways(graph.test).tolist():
        order = [each for each, _ in model.top_tails(head, relation, 50)]
        ranks.append(1 + sum((head, relation, each) not in known for each in order[: order.index(tail)]))

    for flags, relation in [([], 3), (["--heads"], 3 + len(graph.relations))]:
        lines = output_of("query", [folder, "e7", "r3", "--top", 4, *flags]).splitlines()
        assert {line.split("\t")[0] for line in lines} == {f"e{each[2]}" for each in known if each[:2] == (7, relation)}
    with pytest.raises(SystemExit, match="no entity 'e50'"):
        output_of("query", [folder, "e50", "r3"])
    assert not dist.is_initialized()
    return np.mean(1 / np.array(ranks)), graph.train.tolist()


def test_a_crashed_run_is_continued_mid_epoch_on_other_ranks_and_answers_queries(tmp_path):
    crashed, continued = tmp_path / "crashed", tmp_path / "continued"
    options = ["--entities", 50, "--width", 32, "--batch-size", 64]
    first_epoch = torch_ranks(2, trainer, [tmp_path / "whole", *options, "--epochs", 1])
    killed(2, [crashed, *options, "--every-steps", 2], step=6)
    saved_step = relume.open(crashed).step
    files = {path: path.read_bytes() for path in crashed.rglob("*") if path.is_file()}

    ranks = torch_ranks(3, trainer, [continued, "--init-from", crashed, "--epochs", 4, "--batch-size", 64])
    found = report(continued)
    assert (found["entities"], found["width"], found["resumed_step"], len(found["losses"])) == (50, 32, saved_step, 4)
    assert files == {path: path.read_bytes() for path in crashed.rglob("*") if path.is_file()}

    mrr, triples = torch_ranks(0, plain_answers, continued)[0]
    assert found["test"]["mrr"] == pytest.approx(mrr, abs=0.01)
    end = int(re.search(r"epoch 1: step (\d+)", ranks[0]["log"])[1])
    batches = [each for rank in first_epoch for each in rank["batches"][:saved_step]]
    batches += [each for rank in ranks for each in rank["batches"][: end - saved_step]]
    assert sorted(triple for batch in batches for triple in batch) == sorted(triples)


def refusals(folder):
    def refused(message, *arguments):
        with pytest.raises(SystemExit, match=message):
            output_of("train", [folder / "run", "--data", folder, "--epochs", 1, *arguments])

    refused("train.txt is missing")
    (folder / "train.txt").write_text("a\tr\tb\na r b\n")
    refused("train.txt, line 2: expected a head")
    (folder / "train.txt").write_text("a\tr\tb\n")
    (folder / "test.txt").write_text("\n")
    refused("test.txt holds no triples")
    (folder / "test.txt").write_text("b\tr\ta\n")
    log = output_of("train", [folder / "run", "--data", folder, "--epochs", 2, "--every-steps", 1])
    assert epochs_in(log) == [1, 2]
    for name in ("train.txt", "test.txt"):
        (folder / name).write_text("a\tr\tc\n")
    refused("trained on other entities")


def test_bad_data_and_another_graph_are_refused(tmp_path):
    torch_ranks(0, refusals, tmp_path)
