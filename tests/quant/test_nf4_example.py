import re

import pytest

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
