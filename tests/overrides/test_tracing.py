"""Ops that are replaced above autograd meet tracers and dispatch modes, and must not upset them."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_tiled
from tests.support.processes import run_python
from tests.support.tiling import expect_tiling, patched


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


CALLS = {
    "attention": attend,
    "cdist": lambda x: torch.cdist(x, x, p=1),
    "quantile": lambda x: x.quantile(0.5, dim=-1),
    "softmax": lambda x: x.softmax(-1, dtype=torch.float16),
}


class Calling(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


@pytest.mark.parametrize("name", CALLS)
def test_export_keeps_a_dynamic_size_unbounded(name, device):
    if name == "quantile" and torch.__version__ < "2.13":
        pytest.skip("stock torch cannot export it with a dynamic size")
    small, large = torch.randn(3, 2, 5, 8), torch.randn(20, 2, 5, 8)
    shapes = [{0: torch.export.Dim("batch")}]
    with patched(device):
        program = torch.export.export(
            Calling(CALLS[name]), (small.to(device),), dynamic_shapes=shapes
        )
        with torch_tiled.config(max_elements=500), expect_tiling(name):
            result = program.module()(large.to(device))
    assert_close(result.cpu(), CALLS[name](large))


def test_export_gives_the_program_that_it_gives_without_the_patch(mps):
    done = run_python(
        """
        import torch
        from tests.support import simulated_mps
        simulated_mps.load()

        class Model(torch.nn.Module):
            def forward(self, x):
                bags = torch.nn.functional.embedding_bag(x.long(), x)
                weights = x.softmax(0), x.log_softmax(1, torch.half)
                median = x.quantile(0.5) if torch.__version__ >= "2.13" else x  # Or stock fails.
                return bags, weights, torch.cdist(x, x), median, (x @ x.T).tril()

        def programs():
            for device in ("mps", "cpu"):
                program = torch.export.export(Model(), (torch.ones(5, 8, device=device),))
                for each in (program, program.run_decompositions({}), program.run_decompositions()):
                    yield str(each.graph)

        stock = list(programs())
        import torch_tiled
        torch_tiled.patch("cpu")
        with torch_tiled.config(max_elements=10):
            assert list(programs()) == stock
        print(stock[2])
        """
    )
    assert "aten._softmax" in done.stdout


def test_compile_with_a_size_that_depends_on_data():
    def attend_to_some(x):
        return attend(x[x[:, 0, 0, 0] > 0])

    x = torch.randn(9, 2, 5, 8)
    with patched("cpu"), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        result = torch.compile(attend_to_some, backend="aot_eager", fullgraph=True)(x)
    assert_close(result, attend_to_some(x))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda call: torch.compile(call, backend="aot_eager", fullgraph=True),
        lambda call: torch_tiled.auto_batch(lambda x, batch_size: call(x)),
    ],
    ids=["compile", "auto_batch"],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_safe_attention_under_a_dispatch_mode(wrap, mode, device):
    x = torch.randn(3, 2, 5, 8)
    with patched(device), mode():
        assert_close(wrap(attend)(x.to(device)).cpu(), attend(x))
