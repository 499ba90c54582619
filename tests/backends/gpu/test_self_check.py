"""Every native route passes its own self-check, and the check tells right from wrong."""

import dataclasses

import pytest

from torch_tiled.backends.gpu import self_check, spot_check
from torch_tiled.backends.gpu.launching import RouteError
from torch_tiled.backends.gpu.route import all_routes
from torch_tiled.tiling import inside_op, run, sampling


@pytest.fixture(params=all_routes())
def route(request, native_gpu):
    route = all_routes()[request.param]
    if native_gpu.type not in route.devices:
        pytest.skip("another kind of GPU has this route")
    if obstacle := route.obstacle(native_gpu):
        pytest.skip(obstacle)
    return route


def test_route_passes(route, native_gpu):
    self_check.check(route, native_gpu)


def test_route_fails_if_its_kernel_does_nothing(route, native_gpu):
    def idle(*arguments):
        job = route(*arguments)
        return job and dataclasses.replace(job, kernel=lambda tile: None)

    with pytest.raises(RouteError, match="where the CPU has"):
        self_check.check(dataclasses.replace(route, describe=idle), native_gpu)


def test_a_right_result_passes_both_kinds_of_spot_check(route, native_gpu, monkeypatch):
    monkeypatch.setattr(sampling, "_END_LENGTH", 40)
    first, *_, last = route.cases()
    for case in (first, last):
        with inside_op():
            arguments = self_check._copy(case, native_gpu, float64=False)
            job = route(*arguments)
            run(route.name, job)
            assert spot_check.first_mismatch(route.name, route.reference(*arguments)) is None
            assert not spot_check.misreads_its_inputs(route.name, job)
