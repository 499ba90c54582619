"""Ranks the tails of a knowledge graph with `knn`, and checks that against PyKEEN's own scores.

TransE scores a triple by minus the distance from head + relation to the tail. So the best tails are
the entities nearest to that sum, and no (triples x entities x dimensions) tensor is needed to find
them. Needs the `examples` extra. The Nations graph comes with PyKEEN.
"""

import torch
from pykeen.datasets import Nations
from pykeen.models import TransE
from pykeen.training import SLCWATrainingLoop

import torch_tiled

K = 3


def best_tails(model, heads, relations, k):
    entities = model.entity_representations[0]()
    queries = entities[heads] + model.relation_representations[0]()[relations]
    metric = {1: "manhattan", 2: "euclidean"}[model.interaction.p]
    return torch_tiled.knn(queries, entities, k, metric=metric)


def main():
    graph = Nations()
    model = TransE(triples_factory=graph.training, embedding_dim=32, random_seed=0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    loop = SLCWATrainingLoop(model=model, triples_factory=graph.training, optimizer=optimizer)
    loop.train(graph.training, num_epochs=20, batch_size=512, use_tqdm=False, pin_memory=False)

    heads, relations, tails = graph.testing.mapped_triples.unbind(1)
    with torch.no_grad():
        distances, ranked = best_tails(model.eval(), heads, relations, K)
        scores = model.score_t(graph.testing.mapped_triples[:, :2])
    torch.testing.assert_close(-distances, scores.topk(K).values)
    torch.testing.assert_close(-distances, scores.gather(1, ranked))

    hits = (ranked == tails[:, None]).any(1).float().mean()
    print(f"The {K} best tails of all {len(tails)} test triples are those that PyKEEN scores best.")
    print(f"Hits@{K}, unfiltered: {hits:.2f}")


if __name__ == "__main__":
    main()
