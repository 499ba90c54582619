"""Every native route passes its own self-check, and the check tells right from wrong."""

import dataclasses

import pytest

from torch_tiled.backends.gpu import self_check, spot_check
from torch_tiled.backends.gpu.launching import RouteError
from torch_tiled.backends.gpu.route import all_routes
from torch_tiled.tiling import inside_op, run, sampling


@pytest.fixture(params=all_routes())
def route(request, native_mps):
    route = all_routes()[request.param]
    if obstacle := route.obstacle(native_mps):
        pytest.skip(obstacle)
    return route


def test_route_passes(route, native_mps):
    self_check.check(route, native_mps)


def test_route_fails_if_its_kernel_does_nothing(route, native_mps):
    def idle(*arguments):
        job = route(*arguments)
        return job and dataclasses.replace(job, kernel=lambda tile: None)

    with pytest.raises(RouteError, match="where the CPU has"):
        self_check.check(dataclasses.replace(route, describe=idle), native_mps)


def test_a_right_result_passes_both_kinds_of_spot_check(route, native_mps, monkeypatch):
    monkeypatch.setattr(sampling, "_END_LENGTH", 40)
    first, *_, last = route.cases()
    for case in (first, last):
        with inside_op():
            arguments = self_check._copy(case, native_mps, float64=False)
            job = route(*arguments)
            run(route.name, job)
            assert spot_check.first_mismatch(route.name, route.reference(*arguments)) is None
            assert not spot_check.misreads_its_inputs(route.name, job)
