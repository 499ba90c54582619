"""Every native route passes its own self-check, and the check tells right from wrong."""

import dataclasses

import pytest

from torch_tiled.backends.mps import self_check
from torch_tiled.backends.mps.route import RouteError, all_routes


@pytest.fixture(params=all_routes())
def route(request, native_mps):
    route = all_routes()[request.param]
    if obstacle := route.obstacle():
        pytest.skip(obstacle)
    return route


def test_route_passes(route):
    self_check.check(route)


def test_route_fails_if_its_kernel_does_nothing(route):
    def idle(*arguments):
        job = route(*arguments)
        return job and dataclasses.replace(job, kernel=lambda tile: None)

    with pytest.raises(RouteError, match="where the CPU has"):
        self_check.check(dataclasses.replace(route, describe=idle))
