"""Load a run's checkpoint into the plain model, in one process, and list the best answers to a question."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from graph import Graph, generate_graph, read_graph
from model import ComplEx

import relume


def number_of(name: str, names: list[str], kind: str) -> int:
    if name not in names:
        raise SystemExit(f"The graph has no {kind} {name!r}. Its first few are {', '.join(names[:5])}.")
    return names.index(name)


def load(checkpoint: relume.Checkpoint, data: Path | None) -> tuple[ComplEx, Graph]:
    described = checkpoint.describe()
    entities, width = described["model"]["entities.weight"]["shape"]
    graph = read_graph(data) if data else generate_graph(entities)
    if described["progress"]["graph"] != graph.fingerprint():
        raise SystemExit("The checkpoint was trained on other entities or relations. Pass the same --data.")
    model = ComplEx(entities, len(graph.relations), width)
    checkpoint.load_into(model=model)
    return model, graph


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the run's folder")
    parser.add_argument("entity")
    parser.add_argument("relation")
    parser.add_argument("--data", type=Path, help="the folder of triples that the run was trained on, if any")
    parser.add_argument("--top", type=int, default=10, help="how many answers to list")
    parser.add_argument("--heads", action="store_true", help="take the entity for the tail, and list heads")
    options = parser.parse_args(argv)
    if options.top < 1:
        parser.error("--top must be at least 1")

    model, graph = load(relume.open(options.folder), options.data)
    entity = number_of(options.entity, graph.entities, "entity")
    relation = number_of(options.relation, graph.relations, "relation") + options.heads * len(graph.relations)
    for answer, score in model.top_tails(entity, relation, options.top):
        print(f"{graph.entities[answer]}\t{score:.3f}")


if __name__ == "__main__":
    main()
