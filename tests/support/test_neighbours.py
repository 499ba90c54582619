import pytest
import torch

from tests.support.neighbours import assert_nearest, assert_same_but_for_near_ties

KEYS = torch.tensor([[1.0, 2.0, 2.000001, 3.0, 3.000001, 9.0]], dtype=torch.float64)


def compare(ours):
    theirs = torch.tensor([[0, 1, 2, 3]])
    assert_same_but_for_near_ties(torch.tensor([ours]), theirs, KEYS, KEYS * 1e-5)


@pytest.mark.parametrize("ours", [[0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 2, 4]])
def test_near_ties_may_swap_within_the_list_and_across_its_end(ours):
    compare(ours)


@pytest.mark.parametrize(
    "ours", [[1, 0, 2, 3], [0, 1, 2, 5], [0, 1, 1, 3], [0, 1, 3, 4], [0, 1, 2]]
)
def test_any_other_difference_is_refused(ours):
    with pytest.raises(AssertionError):
        compare(ours)


@pytest.mark.parametrize(("distances", "indices"), [([1, 1.001], [0, 1]), ([1, 1.0], [1, 0])])
def test_wrong_distances_and_ties_are_refused(distances, indices):
    queries, points = torch.zeros(1, 1), torch.tensor([[1.0], [-1.0], [5.0]])
    assert_nearest((torch.ones(1, 2), torch.tensor([[0, 1]])), queries, points)
    with pytest.raises(AssertionError):
        assert_nearest((torch.tensor([distances]), torch.tensor([indices])), queries, points)
