"""The simulated device itself, with torch_tiled's patch switched off."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_tiled
from tests.support import opinfo, simulated_mps
from tests.support.memory import peak_cpu_bytes
from tests.support.simulated_mps import (
    Violation,
    families,
    limits,
    loading,
    playing,
    rules,
    skip_if_stock_lacks_a_kernel,
    watch,
)
from torch_tiled.errors import is_too_big

pytestmark = pytest.mark.skipif(not simulated_mps.is_loaded(), reason="the device is real")


@pytest.fixture(autouse=True)
def stock_torch():
    torch_tiled.unpatch("mps")
    yield
    simulated_mps.forget_violations()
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
    "transposed convolution": lambda x: F.conv_transpose1d(x, x[0, :, None], x[1, 0, :1], 2),
    "norms": lambda x: F.rms_norm(F.group_norm(x, 2), (5,), x[0, 0]),
    "made of other ops": lambda x: x.roll(1).masked_scatter(x > 0, x).masked_select(x < 1),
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


@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "batch_first": True}])
def test_lstm_has_its_own_kernels(options):
    host, x = torch.nn.LSTM(3, 4, 2, **options), torch.randn(5, 2, 3)
    device = copy.deepcopy(host).to("mps")
    with watch() as seen:
        for model, input in ((host, x), (device, x.to("mps"))):
            output, (_, cell) = model(input)
            (output.square().sum() + cell.sum()).backward()
    assert {"_lstm_mps", "lstm_mps_backward"} <= {*seen.ops}
    for ours, theirs in zip(device.parameters(), host.parameters(), strict=True):
        assert_close(ours.grad.cpu(), theirs.grad)


def test_4_bit_weights_multiply():
    codes, x = torch.randint(16, (8, 32)), torch.randn(3, 32)
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to("mps", torch.uint8)
    packed = torch._convert_weight_to_int4pack(pairs, 2)
    result = torch._weight_int4pack_mm(x.to("mps"), packed, 32, ones(1, 8, 2) * 2)
    assert_close(result.cpu(), x @ ((codes - 8) * 2.0 + 2).T)


def test_every_kernel_of_a_mac_is_registered_and_has_a_class():
    ops = loading.ops_with_a_mac_kernel()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert [op for op in ops if not has_kernel(f"aten::{op}", "MPS")] == []
    if torch.__version__ < "2.15":  # The evidence ends there.
        names = {rules.base_name(op) for op in ops - loading.IN_DEVICE_CPP}
        assert names - loading.LAYOUT_OPS - families.listed_ops() == set()


KERNELS = {
    "repeat": (lambda x: x.repeat(1, 2, 1, 1), "repeat"),
    "pad": (lambda x: F.pad(x, (1, 1)), "constant_pad_nd"),
    "pool": (lambda x: F.max_pool2d(x, 2), "max_pool2d"),
    "convolution": (lambda x: F.conv2d(x, x), "_mps_convolution"),
    "rms_norm": (lambda x: F.rms_norm(x, (4, 2, 2), x[0]), "_fused_rms_norm"),
    "copy": (lambda x: x.clone(), "copy_"),
}


@pytest.mark.parametrize("name", KERNELS)
def test_is_one_kernel(name):
    (call, kernel), x = KERNELS[name], ones(1, 4, 2, 2)
    with watch() as seen:
        call(x)
    assert seen.ops == [kernel]


def test_a_guard_on_copy_from_alone_does_not_cure_copy():
    """As on a Mac, whose `copy_` does not dispatch to it."""
    sizes = []
    with torch.library._scoped_library("aten", "IMPL") as library:
        small, large = ones(20, 2), ones(20, 20)
        library.impl("_copy_from", lambda x, to: sizes.append(x.numel()) or to, "MPS")
        with playing("2.10"), limits(max_elements=100):
            small.T.contiguous()
            with pytest.raises(Violation):
                large.T.contiguous()
    assert sizes == [40]


def refuses(call):
    try:
        call()
    except Violation:
        return True
    return False


# With a limit of 100: the torch, a call of size n, and the largest n that is right, if any.
CEILINGS = {
    "graph": ("2.13", lambda n: ones(n, 2).ceil(), 50),
    "graph, behind a view": ("2.13", lambda n: ones(n)[1:3].ceil(), 101),
    "graph, the result": ("2.13", lambda n: ones(1, 2).repeat(n, 1), 50),
    "graph, an out": ("2.13", lambda n: torch.arange(n, out=ones(0)), 100),
    "s32": ("2.13", lambda n: ones(n, 1).tril(), 100),
    "s32, the span": ("2.13", lambda n: ones(2, n)[:, :1].tril(), 99),
    "s32, behind a view": ("2.13", lambda n: ones(n, 1)[1:3].tril(), None),
    "u32": ("2.13", lambda n: ones(n).sum(), 201),
    "u32, once a graph": ("2.12", lambda n: ones(n).sum(), 100),
    "u32, later checked": ("2.16", lambda n: ones(n).sum(), 201),
    "splits": ("2.11", lambda n: ones(n)[::2].atan2(ones(1)), None),
    "splits, once a graph": ("2.10", lambda n: ones(n).atan2(ones(1)), 100),
    "64 bits": ("2.14", lambda n: ones(400).index_select(0, ones(n, dtype=torch.int32)), 201),
    "gather": ("2.13", lambda n: ones(n).gather(0, ones(n, dtype=torch.int64)), None),
    "pow by a number": ("2.13", lambda n: ones(n).pow_(3), None),
    "pow by a tensor": ("2.13", lambda n: 3 ** ones(n), 100),
    "isnan": ("2.13", lambda n: ones(n).isnan(), None),
    "isnan, once a graph": ("2.12", lambda n: ones(n).isnan(), 100),
    "mask as an index": ("2.13", lambda n: ones(n)[ones(n, dtype=torch.bool)], 100),
    "zero": ("2.10", lambda n: ones(n).zero_(), None),
    "fill": ("2.10", lambda n: ones(n).fill_(2), 100),
    "cat of blocks": ("2.13", lambda n: torch.cat([ones(n), ones(n)]), None),
    "cat of columns": ("2.13", lambda n: torch.cat([ones(n, 1), ones(n, 1)], 1), 50),
    "plain copy": ("2.10", lambda n: ones(n)[1:].clone().cpu(), None),
    "strided copy": ("2.13", lambda n: ones(n, 2).T.contiguous().half(), None),
    "strided copy, once u32": ("2.12", lambda n: ones(n, 2).T.contiguous(), 100),
    "strided copy, once s32": ("2.12", lambda n: ones(2, n)[:, 0].contiguous(), 99),
    "cast, once a graph": ("2.12", lambda n: ones(n).half(), 100),
    "cast to the host": ("2.13", lambda n: ones(n)[-1:].to("cpu", torch.half), 51),
    "clamp by numbers": ("2.13", lambda n: ones(n).clamp(0, 1), None),
    "clamp by tensors": ("2.13", lambda n: ones(n, 1).clamp(ones(5), ones(5)), 5),
    "lerp": ("2.13", lambda n: torch.lerp(ones(n), ones(n), ones(1)), 25),
    "product": ("2.13", lambda n: ones(n, 2) @ ones(2, 10), 10),
    "linear": ("2.13", lambda n: F.linear(ones(n, 2), ones(10, 2)), 10),
    "inner": ("2.13", lambda n: ones(2, n) @ ones(n, 2), 12),
    "attention": ("2.13", lambda n: attention(ones(1, 1, n, 2)), 10),
    "cdist": ("2.13", lambda n: torch.cdist(ones(n, 5), ones(5, 5)), 4),
}


@pytest.mark.parametrize("name", CEILINGS)
def test_ceiling(name):
    version, call, ceiling = CEILINGS[name]
    with playing(version), limits(max_elements=100, max_inner=12):
        call(ceiling or 1000)
        assert not ceiling or refuses(lambda: call(ceiling + 1))


def decode(keys):
    query, key = (ones(1, 1, n, 64, dtype=torch.bfloat16) for n in (1, keys))
    return F.scaled_dot_product_attention(query, key, key)


def expanded():
    return ones(1, 2).expand(2, 2)


def with_ignored_input(op):
    return op(ones(1) / 0, ones(1, 1, 1), ones(1, 1, 1), beta=0)


def unique(value):
    return torch.tensor([value], device="mps").unique(return_inverse=True)


# At the real limits: a call, and what cures it in torch 2.10 on macOS 15.0.
FAULTS = {
    "replication": (lambda: F.pad(ones(1, 1, 2**16), (1, 1), "replicate"), {"torch": "2.13"}),
    "unique": (lambda: unique(2**24 + 1), {"torch": "2.14"}),
    "convolution": (lambda: F.conv1d(ones(1, 1, 70000), ones(1, 1, 3)), {"macos": (15, 1)}),
    "decoding": (lambda: decode(1024), {"torch": "2.11"}),
    "baddbmm": (lambda: with_ignored_input(torch.baddbmm), {"torch": "2.14"}),
    "addbmm": (lambda: with_ignored_input(torch.addbmm), {"torch": "2.14"}),
    "expanded mm": (lambda: expanded() @ ones(2, 2), {"torch": "2.12"}),
    "expanded bmm": (lambda: expanded()[None].bmm(ones(1, 2, 2)), {"macos": (26, 4)}),
    "offset out": (lambda: torch.mm(ones(2, 2), ones(2, 2), out=ones(4, 2)[2:]), {"torch": "2.14"}),
    "inner": (lambda: ones(16, 32769) @ ones(32769, 16), {"torch": "2.14"}),
    "histc": (lambda: ones(2).histc(8192), {"torch": "2.15"}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_and_its_cure(name):
    call, cure = FAULTS[name]
    with playing("2.10"):
        assert refuses(call)
        with playing(**cure):
            call()


def test_faults_begin_at_their_thresholds():
    with playing("2.10"):
        decode(1023), unique(2**24), F.conv1d(ones(1, 1, 2**16 + 2), ones(1, 1, 3))
    frames = (0, 0, 0, 0, 1, 0)
    with playing("2.13"):
        F.pad(ones(1, 1, 1, 256, 255), frames), F.pad(ones(1, 1, 256, 256), frames)
        assert refuses(lambda: F.pad(ones(1, 1, 1, 256, 256), frames))
    row = ones(1, 1, 2049, dtype=torch.complex64)
    row[..., 1:].bmm(row.mT[:, 1:])
    assert refuses(lambda: row.bmm(row.mT))
    with playing("2.14", (27, 0)):
        assert refuses(lambda: expanded() @ ones(2, 2))


def test_playing_nests_and_reaches_torch():
    assert simulated_mps.played()[1] == (15, 0)
    with playing("2.10.0"), playing(macos=(26, 1)):
        assert simulated_mps.played() == ((2, 10), (26, 1))
        assert torch.backends.mps.is_macos_or_newer(26, 0)
    assert not torch.backends.mps.is_macos_or_newer(26, 0)
    with pytest.raises(ValueError, match=r"2\.9"), playing("2.9"):
        pass


def test_only_what_a_mac_raises_passes_for_too_big():
    with limits(max_elements=100):
        with pytest.raises(Violation, match=rules.TOO_LARGE) as raised:
            ones(101).ceil()
        with pytest.raises(Violation) as silent:
            ones(11, 11).ceil()
    assert is_too_big(raised.value) and not is_too_big(silent.value)
    assert simulated_mps.violations() == [str(raised.value), str(silent.value)]
    simulated_mps.forget_violations()
    assert simulated_mps.violations() == []


def test_honest_errors_are_not_counted():
    with pytest.raises(TypeError, match="float64"):
        ones(2).double()
    with pytest.raises(NotImplementedError):
        torch.fake_quantize_per_tensor_affine(ones(2), 1, 0, 0, 9)
    with limits(max_buffer_bytes=4), pytest.raises(Violation, match="buffer size"):
        ones(2)
    assert simulated_mps.violations() == []


def test_devices_do_not_mix():
    assert (ones(2) + torch.tensor(1.0)).is_mps
    with pytest.raises(Violation, match="same device"):
        ones(2) + torch.ones(2)


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="fixed in torch")
def test_histc_takes_scratch_for_each_element_and_bin():
    values = ones(1000)
    with watch() as seen:
        torch.histc(values, 50)
    assert seen.peak_bytes == 1000 * 50 * 4


def test_the_real_inner_limit_needs_both_output_dimensions():
    assert (ones(15, 32767) @ ones(32767, 16))[0, 0] == 32767
    with pytest.raises(Violation, match="inner"):
        ones(16, 32767) @ ones(32767, 16)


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
    with playing("2.13"), watch() as seen:
        F.linear(x, ones(3, 4)).square().sum().backward()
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


def test_events_and_streams():
    stream = torch.Stream("mps")
    for kind in (torch.mps.Event, lambda **options: torch.Event("mps", **options)):
        start, end = kind(enable_timing=True), kind(enable_timing=True)
        with watch() as seen:
            start.record(), end.record(), end.synchronize(), stream.synchronize()
        assert end.query() and start.elapsed_time(end) > 0 and seen.synchronizations == 2


def test_tensors_print_save_and_clone():
    x, file = torch.arange(4.0).to("mps")[1:], io.BytesIO()
    torch.save(x, file)
    for same in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(x), torch._lazy_clone(x)):
        assert repr(same.add_(1)) == "tensor([2., 3., 4.], device='mps:0')"
    assert x.tolist() == [1, 2, 3]


def test_a_scaled_step_of_a_fused_optimizer():
    weight = ones(2).requires_grad_()
    optimizer, scaler = torch.optim.Adam([weight], 0.25, fused=True), torch.amp.GradScaler("mps")
    scaler.scale((weight * 3).sum()).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert_close((weight.grad, weight.detach()), (ones(2) * 3, ones(2) * 0.75))


def test_a_result_is_not_copied():
    x = ones(1000)
    with peak_cpu_bytes() as peak:
        kept = [x + x, x + x]
    assert peak.bytes == sum(result.nbytes for result in kept)  # The host's own memory lives on.


@pytest.mark.slow
def test_a_language_model_generates():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=64, n_layer=1, n_head=1)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 5))
    expected = model.generate(prompt, max_new_tokens=4)
    assert_close(model.to("mps").generate(prompt.to("mps"), max_new_tokens=4).cpu(), expected)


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
