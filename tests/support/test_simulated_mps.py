"""The simulated device itself, with torch_tiled's patch switched off."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_tiled
from tests.support import opinfo, simulated_mps
from tests.support.memory import peak_cpu_bytes
from tests.support.simulated_mps import Violation, limits, skip_if_stock_lacks_a_kernel, watch

pytestmark = pytest.mark.skipif(not simulated_mps.is_loaded(), reason="the device is real")


@pytest.fixture(autouse=True)
def stock_torch():
    torch_tiled.unpatch("mps")
    yield
    torch_tiled.patch("mps")


def ones(*shape, **options):
    return torch.ones(*shape, **options).to("mps")


def attention(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


PROGRAMS = {
    "products": lambda x: torch.einsum("bij,bkj->bik", x, x) @ x,
    "linear": lambda x: F.linear(x, x[0], x[1, :, 0]),
    "attention": attention,
    "cdist": lambda x: torch.cdist(x, x + 1, p=1) + torch.cdist(x, x + 1),
    "indexing": lambda x: x[x > 0].sum() + x[torch.tensor([1, 0]), 1:].topk(2).values,
    "layers": lambda x: F.layer_norm(F.gelu(x), (5,)).softmax(-1) * x,
    "convolution": lambda x: F.max_pool2d(F.conv2d(x[None], x[None, :, :2, :2]), 2),
    "lists": lambda x: torch.cat([x, x.half().float()]).cumsum(1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients_are_the_cpus(name):
    host = torch.randn(2, 4, 5, requires_grad=True)
    device = host.detach().to("mps").requires_grad_()
    expected, result = PROGRAMS[name](host), PROGRAMS[name](device)
    assert result.is_mps
    assert_close(result.cpu(), expected)
    expected.square().sum().backward()
    with skip_if_stock_lacks_a_kernel():
        result.square().sum().backward()
    assert_close(device.grad.cpu(), host.grad, atol=1e-3, rtol=1e-3)


REFUSED = {
    "operand": (lambda: ones(101).sum(), "an operand has 101"),
    "result": (lambda: torch.cat([ones(60), ones(60)]), "the result has 120"),
    "product": (lambda: ones(11, 2) @ ones(2, 11), "the result has 121"),
    "linear": (lambda: F.linear(ones(11, 2), ones(11, 2)), "in linear"),
    "attention": (lambda: attention(ones(1, 1, 11, 2)), "math_for_mps"),
    "offset view": (lambda: ones(200)[1:3].sum(), "behind a view has 199"),
    "strided copy": (lambda: ones(20, 20)[:, 0].contiguous(), "span"),
    "casting copy": (lambda: ones(101).half(), "span"),
    "offset out": (lambda: torch.mm(ones(2, 2), ones(2, 2), out=ones(4, 2)[2:]), "never arrives"),
    "stride 0": (lambda: torch.bmm(ones(1, 1, 2).expand(1, 2, 2), ones(1, 2, 2)), "stride of 0"),
    "inner": (lambda: ones(2, 9) @ ones(9, 2), "inner dimension of 9"),
    "cdist": (lambda: torch.cdist(ones(5, 5), ones(5, 5)), "a temporary has 125"),
    "beta=0": (lambda: torch.baddbmm(ones(1) / 0, ones(1, 1, 1), ones(1, 1, 1), beta=0), "beta=0"),
    "devices": (lambda: ones(2) + torch.ones(2), "same device"),
    "float64": (lambda: ones(2).double(), "float64"),
    "no kernel": (
        lambda: torch.fake_quantize_per_tensor_affine(ones(2), 1, 0, 0, 9),
        "implemented",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refuses(name):
    call, text = REFUSED[name]
    with limits(max_elements=100, max_inner=8), pytest.raises(Violation, match=text):
        call()


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="fixed in torch")
def test_histc_takes_scratch_for_each_element_and_bin():
    values = ones(1000)
    with watch() as seen:
        torch.histc(values, 50)
    assert seen.peak_bytes == 1000 * 50 * 4
    with pytest.raises(Violation, match="abort"):
        torch.histc(values, 8192)


def test_the_real_inner_limit_needs_both_output_dimensions():
    assert (ones(15, 32767) @ ones(32767, 16))[0, 0] == 32767
    with pytest.raises(Violation, match="inner"):
        ones(16, 32767) @ ones(32767, 16)


def test_allows_blits_views_and_split_kernels_at_any_size():
    host = torch.randn(40, 10)
    with limits(max_elements=100):
        big = host.to("mps")
        big[3:20].copy_(big[20:37].clone())
        big[1:3, :4].copy_(ones(2, 4))
        assert big[-2:].sum().item() == pytest.approx(host[-2:].sum().item())
        result = (big * 2).cpu()
    host[3:20], host[1:3, :4] = host[20:37].clone(), 1
    assert torch.equal(result, host * 2)


def test_memory_limits_use_torchs_texts():
    with limits(max_buffer_bytes=1024), pytest.raises(Violation, match="Invalid buffer size: 1"):
        ones(256)
    with limits(max_total_bytes=torch.mps.current_allocated_memory() + 1000):
        kept = ones(200)
        with pytest.raises(Violation, match="MPS backend out of memory"):
            kept + 1


def test_one_chosen_allocation_fails():
    simulated_mps.fail_allocation(2)
    ones(1)
    with pytest.raises(Violation, match="MPS backend out of memory"):
        ones(1)
    ones(1)


def test_new_memory_is_nan_and_host_view_aliases_it():
    tensor = torch.empty(4, device="mps")
    assert tensor.isnan().all()
    simulated_mps.host_view(tensor[2:]).fill_(3)
    assert tensor[2:].tolist() == [3, 3]


def test_out_is_resized():
    out = ones(0)
    assert torch.mm(ones(2, 3), ones(3, 2), out=out) is out
    assert out.tolist() == [[3, 3], [3, 3]]


def test_watch():
    a = ones(1, 8, 8)
    with watch() as seen:
        torch.bmm(a, a).cpu()
        with watch() as inner:
            torch.mps.synchronize()
    assert seen.ops == ["bmm", "copy_"]
    assert (seen.peak_bytes, seen.allocations, seen.host_reads) == (256, 1, 1)
    assert (seen.synchronizations, inner.synchronizations, inner.peak_bytes) == (1, 1, 0)


def test_a_macs_own_kernels_bypass_mm_and_bmm():
    x = ones(1, 2, 4, 4, requires_grad=True)
    with watch() as seen:
        F.linear(x, ones(3, 4)).sum().backward()
        attention(x.detach())
    assert {"linear", "linear_backward", "_scaled_dot_product_attention_math_for_mps"} <= {
        *seen.ops
    }
    assert not {"mm", "addmm", "bmm"} & {*seen.ops}


def test_a_violation_in_backward_keeps_its_type():
    loss = (ones(20, 2, requires_grad=True) @ ones(2, 20)).sum()
    with limits(max_elements=100), pytest.raises(Violation):
        loss.backward()


def test_random_numbers_have_their_own_generator():
    def draw():
        return F.dropout(torch.rand(50, device="mps")).cpu()

    host_state, state = torch.get_rng_state(), torch.mps.get_rng_state()
    first = draw()
    assert not torch.equal(draw(), first)
    torch.mps.set_rng_state(state)
    assert torch.equal(draw(), first)
    assert torch.equal(torch.get_rng_state(), host_state)
    own = [torch.Generator("mps").manual_seed(1) for _ in range(2)]
    assert torch.equal(*(torch.randn(5, device="mps", generator=each) for each in own))


def test_autocast_inference_mode_and_compile():
    x = ones(1, 2, 2)
    with torch.autocast("mps", torch.float16):
        assert (x @ x).dtype == torch.float16
    with torch.inference_mode():
        assert_close(attention(x), x)
    compiled = torch.compile(lambda x: (x @ x).sin(), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x.requires_grad_()), (x @ x).sin())


def test_opinfo_samples_are_the_same_on_each_device():
    pairs = list(zip(opinfo.samples("topk"), opinfo.samples("topk", "mps"), strict=True))
    assert pairs
    for host, device in pairs:
        assert_close(torch.topk(*device.args).values.cpu(), torch.topk(*host.args).values)


def test_peak_cpu_bytes_is_exact():
    earlier = torch.empty(5000)
    with peak_cpu_bytes() as peak:
        del earlier
        kept = torch.empty(100)
        torch.empty(1000)
        torch.empty(500)
    assert peak.bytes == kept.nbytes + 4000


def test_forward_mode_with_an_operand_that_has_no_tangent(mps):
    x = torch.arange(3.0).to(mps)
    assert torch.func.jvp(lambda y: y * x, (x,), (x,))[1].tolist() == [0, 1, 4]
