"""Searches points that no one process holds.

    torchrun --standalone --nproc-per-node 2 examples/sharded_search.py

Each rank makes its own shard of the points, and all of them get the neighbours among all shards.
"""

import torch
import torch.distributed as dist

import torch_tiled

DIMS, QUERIES, K = 64, 1000, 5


def shard_of(rank):
    """Stands for loading this rank's file. Shards need not be equally large."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(20_000 * (rank + 1), DIMS, generator=generator)


def main():
    dist.init_process_group("gloo")
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    points = shard_of(rank)

    # Every rank needs the same queries. These lie beside the last points of the last shard.
    queries = points[-QUERIES:] + 0.01 if rank == last else torch.empty(QUERIES, DIMS)
    dist.broadcast(queries, src=last)

    distances, indices = torch_tiled.knn(queries, points, K, group=dist.group.WORLD)
    print(
        f"rank {rank} holds {len(points)} points. The last query's nearest is point "
        f"{indices[-1, 0]}, at {distances[-1, 0]:.2f}\n",
        end="",
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
