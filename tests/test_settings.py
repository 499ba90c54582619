import itertools
import threading

import pytest
import torch

import torch_tiled
from torch_tiled import settings
from torch_tiled.tiling import inside_op, limits_for


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (4096, 4096),
        (1e9, 10**9),
        ("4096", 4096),
        ("512MB", 512 * 10**6),
        ("1.5 GiB", 3 * 2**29),
        (" 2kib ", 2048),
        (" 1e9", 10**9),
        ("2**30", 2**30),
    ],
)
def test_budget_forms(given, expected):
    with torch_tiled.config(memory_budget=given) as chosen:
        assert chosen.memory_budget == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("memory_budget", bad) for bad in ("lots", "1,5 GB", "-1", "", 0, True, float("nan"))],
        ("max_elements", 2.5),
        ("max_inner", -1),
        ("backend", "metal"),
        ("progress", "sometimes"),
        ("fallback", "cpu"),
    ],
)
def test_a_malformed_setting_changes_nothing(name, value):
    before = settings.current()
    with pytest.raises(ValueError, match=f"{name} must be .* but got"):
        torch_tiled.config(**{"max_elements": 7, name: value})
    assert settings.current() == before


def test_an_unknown_setting_lists_the_known():
    with pytest.raises(TypeError, match=r"'budget'.*memory_budget"):
        torch_tiled.config(budget=1)


def test_applies_at_once_to_every_thread_and_restores_on_error():
    seen = []
    scope = torch_tiled.config(max_inner=5)
    thread = threading.Thread(target=lambda: seen.append(torch_tiled.config().max_inner))
    thread.start()
    thread.join()
    with pytest.raises(KeyError), scope:
        with torch_tiled.config(max_inner=None):
            seen.append(torch_tiled.config().max_inner)
        seen.append(torch_tiled.config().max_inner)
        raise KeyError
    assert seen == [5, None, 5]
    assert torch_tiled.config().max_inner is None


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))])
def test_overlapping_blocks_may_end_in_any_order(order):
    """As those of several threads do."""
    blocks = {n: torch_tiled.config(memory_budget=n + 1).__enter__() for n in range(3)}
    for number in order:
        blocks.pop(number).__exit__()
        assert torch_tiled.config().memory_budget == (max(blocks) + 1 if blocks else None)


@pytest.mark.parametrize("text", ["1e9", " 1E9 ", "1_000_000_000", "10**9", "1.0e+9"])
def test_numbers_as_people_type_them(text, monkeypatch):
    monkeypatch.setenv("TORCH_TILED_MAX_ELEMENTS", text)
    monkeypatch.setenv("TORCH_TILED_MEMORY_BUDGET", text)
    assert settings._from_environment() == settings.Settings(10**9, None, 10**9)


def test_environment(monkeypatch):
    values = {"MAX_ELEMENTS": "9", "MEMORY_BUDGET": "1KB", "BACKEND": "Portable", "PROGRESS": "0"}
    for name, value in values.items():
        monkeypatch.setenv(f"TORCH_TILED_{name}", value)
    assert settings._from_environment() == settings.Settings(9, None, 1000, "portable", False)
    monkeypatch.setenv("TORCH_TILED_MAX_INNER", "many")
    with pytest.raises(ValueError, match="TORCH_TILED_MAX_INNER must be a positive integer"):
        settings._from_environment()


def test_an_op_keeps_the_limits_that_it_started_with():
    cpu = torch.device("cpu")
    with torch_tiled.config(max_elements=100):
        with inside_op():
            torch_tiled.config(max_elements=7)
            assert limits_for(cpu).max_elements == 100
        assert limits_for(cpu).max_elements == 7
