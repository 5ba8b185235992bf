"""Train ComplEx with its entity table split over the ranks.

Kill it at any time, and run it again on any number of ranks: it goes on where it was.
"""

from __future__ import annotations

import argparse
import json
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from evaluation import evaluate
from graph import Graph, generate_graph, read_graph
from model import INITIAL_SCALE, ComplEx
from table import ShardedTable, SparseAdam
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import relume
import relume.torch


@dataclass
class Progress:
    """Equal on all ranks, so it needs no reducer when their number changes."""

    graph: str
    losses: list[float] = field(default_factory=list)
    loss_sum: float = 0.0
    questions: int = 0


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("folder", help="the run's folder; \"{node}\" in it stands for the node's name")
    add("--archive", help="a shared folder or a URL that outlives the nodes; it gets only the rows that have changed")
    add("--data", type=Path, help="a folder of tab-separated triples; without it, a graph is generated")
    add("--entities", type=positive, default=400, help="the size of the generated graph")
    add("--init-from", help="another run to continue, finished or not; its table decides --entities and --width")
    add("--epochs", type=positive, default=10, help="in all, with those of --init-from")
    add("--width", type=positive, default=64, help="floats in a row, two for each complex number")
    add("--batch-size", type=positive, default=256, help="triples in a step, on each rank")
    add("--negatives", type=positive, default=64, help="entities drawn in a step, on each rank")
    add("--rate", type=float, default=0.05, help="the learning rate of a new run")
    add("--seed", type=int, default=0, help="of a new run")
    add("--every-steps", type=positive, help="also save every so many steps, in the background")
    add("--every-epochs", type=positive, default=1, help="save every so many epochs, and after the last")
    options = parser.parse_args(argv)
    if options.width % 2:
        parser.error("--width must be even")
    return options


def log(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train_step(
    model: ComplEx, dense: torch.optim.Optimizer, sparse: SparseAdam, triples: torch.Tensor, negatives: int
) -> torch.Tensor:
    """Teach each tail to outscore some entities drawn at random. Returns each triple's loss."""
    heads, relations, tails = triples.unbind(1)
    drawn = torch.randint(model.entities.shape[0], (negatives,), device=triples.device)
    rows, lookup = model.entities(torch.cat([heads, tails, drawn]))
    head_rows, tail_rows, drawn_rows = rows.split([len(heads), len(tails), negatives])
    vectors = model(head_rows, relations)
    right = (vectors * tail_rows).sum(1, keepdim=True)
    wrong = (vectors @ drawn_rows.T).masked_fill(tails[:, None] == drawn, -torch.inf)
    losses = -torch.cat([right, wrong], 1).log_softmax(1)[:, 0]
    losses.mean().backward()
    sparse.step(*lookup.gradients())
    dense.step()
    dense.zero_grad()
    return losses.detach()


def graph_and_width(options: argparse.Namespace) -> tuple[Graph, int]:
    """A crashed run has no report, but each of its checkpoints knows the table's shape."""
    shape = [options.entities, options.width]
    if options.init_from:
        if dist.get_rank() == 0:
            # The other run may be gone by the time that this one is requeued.
            ours = [each for each in (options.folder, options.archive) if each and relume.checkpoints(each)]
            source = ours[0] if ours else options.init_from
            shape = list(relume.open(source).describe()["model"]["entities.weight"]["shape"])
        dist.broadcast_object_list(shape)
    entities, width = shape
    return read_graph(options.data) if options.data else generate_graph(entities), width


def train(options: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    graph, width = graph_and_width(options)
    torch.manual_seed(options.seed)
    model = ComplEx(None, len(graph.relations), width)
    fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    dense = torch.optim.Adam(model.parameters(), lr=options.rate)
    torch.manual_seed(options.seed + 1 + dist.get_rank())  # each rank has its own rows and negatives
    # Attached after fully_shard, which would otherwise take the table for its own.
    model.entities = ShardedTable(len(graph.entities), width, INITIAL_SCALE, device)
    sparse = SparseAdam(model.entities, options.rate)
    loader = relume.torch.DataLoader(graph.train, options.batch_size, shuffle=True, seed=options.seed)
    progress = Progress(graph.fingerprint())

    archive = {"archive": options.archive, "archive_deltas": True} if options.archive else {}
    with relume.Checkpointer(options.folder, every=options.every_steps, **archive) as ckpt:
        ckpt.track(model=model, dense=dense, sparse=sparse, data=loader, progress=progress)
        step = resumed_step = ckpt.resume(init_from=options.init_from, reduce={"sparse/steps": max})
        if progress.graph != graph.fingerprint():
            raise SystemExit("The checkpoint was trained on other entities or relations. Pass the same --data.")
        for epoch in range(loader.epoch + 1, options.epochs + 1):
            for batch in loader:
                losses = train_step(model, dense, sparse, graph.both_ways(batch).to(device), options.negatives)
                totals = torch.stack([losses.sum(), losses.new_tensor(len(losses))])
                dist.all_reduce(totals)
                progress.loss_sum += totals[0].item()
                progress.questions += int(totals[1])
                step += 1
                ckpt.step(step)
            loss = progress.loss_sum / progress.questions
            progress.losses.append(loss)
            progress.loss_sum, progress.questions = 0.0, 0
            if epoch % options.every_epochs == 0 or epoch == options.epochs:
                # Waiting means that an epoch that the log shows as saved never runs again.
                ckpt.save(step, metrics={"epoch": epoch, "loss": loss}, wait=True)
            log(f"epoch {epoch}: step {step}, loss {loss:.4f}")

    return {
        "entities": len(graph.entities),
        "relations": len(graph.relations),
        "width": width,
        "ranks": dist.get_world_size(),
        "resumed_step": resumed_step,
        "steps": step,
        "losses": progress.losses,
        "test": evaluate(model, graph),
    }


def write_report(folder: str, report: dict[str, Any]) -> None:
    path = Path(folder.replace("{node}", os.environ.get("RELUME_NODE") or socket.gethostname()), "report.json")
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(report, indent=2) + "\n")
    draft.replace(path)
    log(f"filtered test MRR {report['test']['mrr']:.3f}; the report is in {path}")


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    owns_group = not dist.is_initialized()
    if owns_group:
        alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group(backend, **alone)
    report = train(options, device)
    if dist.get_rank() == 0:
        write_report(options.folder, report)
    if owns_group:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
