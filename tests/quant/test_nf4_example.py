import re

import pytest
import torch

from tests.support.processes import run_python

pytestmark = pytest.mark.slow


def test_a_real_model_loads_in_less_memory_and_stays_close():
    pytest.importorskip("transformers")
    code = "from examples.nf4_language_model import main; main()"
    output = run_python(code, timeout=900).stdout
    print(output)
    (dense_peak, *peaks), (dense_perplexity, *perplexities) = (
        map(float, re.findall(rf"{column} +([\d.]+)", output)) for column in ("MiB", "perplexity")
    )
    assert len(peaks) == len(perplexities) == 2
    assert max(peaks) < 0.6 * dense_peak
    assert all(dense_perplexity < each < 2 * dense_perplexity for each in perplexities)


def test_a_real_model_computes_what_its_dequantized_weights_do():
    pytest.importorskip("transformers")
    from examples import nf4_language_model as example

    config = example.AutoConfig.from_pretrained(example.MODEL)
    checkpoint = example.hf_hub_download(example.MODEL, "model.safetensors")
    model, dense = (
        example.load(config, checkpoint, options, "cpu", torch.float32)
        for options in ({"double_quant": True}, None)
    )
    dense.load_state_dict(model.state_dict())
    for tokens in (torch.arange(100, 103)[None], torch.arange(100, 160)[None]):
        torch.testing.assert_close(model(tokens).logits, dense(tokens).logits, rtol=0, atol=1e-3)
