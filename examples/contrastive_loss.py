"""Trains two encoders with CLIP's loss, on a batch whose matrix of scores is never built.

Run it from the repository as `python -m examples.contrastive_loss`. The data are two noisy views
of the same random points, and the encoders learn to match them.
"""

import argparse

import torch
import torch.nn.functional as F

import torch_tiled


@torch_tiled.deferred()
def contrastive_loss(first, second, log_scale):
    """The loss, and the share of pairs that are matched. Only the decorator is not stock torch."""
    scores = F.normalize(first) @ F.normalize(second).T * log_scale.exp()
    labels = torch.arange(len(scores), device=scores.device)
    loss = (F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)) / 2
    return loss, (scores.argmax(1) == labels).float().mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--budget", default="64 MiB")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    points = torch.randn(options.batch, 32)
    views = [points @ torch.randn(32, 64) + torch.randn(options.batch, 64) for _ in range(2)]
    views = [view.to(options.device) for view in views]
    encoders = torch.nn.ModuleList(torch.nn.Linear(64, 32) for _ in views).to(options.device)
    log_scale = torch.tensor(2.0, device=options.device, requires_grad=True)
    optimizer = torch.optim.Adam([*encoders.parameters(), log_scale], lr=0.02)

    history = []
    with torch_tiled.config(memory_budget=options.budget):
        for step in range(options.steps):
            loss, matched = contrastive_loss(
                encoders[0](views[0]), encoders[1](views[1]), log_scale
            )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            history.append((loss.item(), matched.item()))
            print(f"step {step}: loss {loss:.3f}, {matched:.1%} matched")
    print(f"\n{torch_tiled.stats()}")
    return history


if __name__ == "__main__":
    main()
