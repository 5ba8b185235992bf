"""Score each new checkpoint of a run while it trains, in one process on any machine that can read the run."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from graph import Graph
from model import ComplEx
from query import load

import relume


@torch.no_grad()
def raw_mrr(model: ComplEx, graph: Graph) -> float:
    """The mean reciprocal rank of the answers to up to 200 test questions, among all entities."""
    heads, relations, tails = graph.both_ways(graph.test[:100]).unbind(1)
    scores = model(model.entities(heads), relations) @ model.entities.weight.T
    return (~(scores < scores.gather(1, tails[:, None]))).sum(1).double().reciprocal().mean().item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("location", help="the run's folder or its archive, which need not exist yet")
    parser.add_argument("--data", type=Path, help="the folder of triples that the run is trained on, if any")
    parser.add_argument("--timeout", default="10m", help="stop once no checkpoint has come for so long")
    options = parser.parse_args(argv)
    for checkpoint in relume.follow(options.location, timeout=options.timeout):
        print(f"step {checkpoint.step}: raw test MRR {raw_mrr(*load(checkpoint, options.data)):.6f}", flush=True)


if __name__ == "__main__":
    main()
