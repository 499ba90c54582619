"""Point sets on which distances are hard to get right, and the distances in float64."""

import torch


def _clustered(count, dims):
    centres = 100 * torch.randn(3, dims)
    return centres[torch.randint(3, (count,))] + 0.01 * torch.randn(count, dims)


def _a_few_near_twins(count, dims):
    points = torch.randn(count, dims)
    points[1::8] = points[0] * (1 + 1e-6 * torch.randn(points[1::8].shape))
    points[-1] = points[0]
    return points


def _on_the_edge_of_trust(count, dims):
    """Pairs whose squared distance is near a quarter of their squared norms."""
    sides = torch.randint(2, (count, 1)) * 2 - 1
    return sides * torch.randn(dims) + 0.6 * torch.randn(count, dims)


HARD_POINTS = {
    "normal": torch.randn,
    "offset": lambda count, dims: torch.randn(count, dims) + 1e4,
    "clustered": _clustered,
    "duplicated": lambda count, dims: torch.randn(5, dims)[torch.randint(5, (count,))],
    "near twins": _a_few_near_twins,
    "edge of trust": _on_the_edge_of_trust,
    "huge": lambda count, dims: torch.randn(count, dims) * 1e29,
    "tiny": lambda count, dims: torch.randn(count, dims) * 1e-33,
    "any magnitude": lambda count, dims: (
        torch.randn(count, dims) * 10.0 ** torch.randint(-30, 29, (count, 1))
    ),
    # Equal terms all round the same way.
    "constant rows": lambda count, dims: torch.randn(count, 1).repeat(1, dims),
}


def exact_distances(x1, x2, p):
    mode = "donot_use_mm_for_euclid_dist"
    return torch.cdist(x1.cpu().double(), x2.cpu().double(), p, compute_mode=mode)


def assert_accurate(found, x1, x2, p, note=""):
    """Within 1e-5 relative, which also means exactly 0 for identical points."""
    expected = exact_distances(x1, x2, p)
    torch.testing.assert_close(
        found.cpu().double(), expected, rtol=1e-5, atol=0, msg=lambda text: f"{note}\n{text}"
    )
