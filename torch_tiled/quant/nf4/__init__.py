"""NF4 weights: the tensor, the layer that holds one, and the conversion of whole models.

`NF4Tensor` runs an op by its handler, from `views`, `copies` or `collectives`. Any other
op acts on the values, as `stand_in` describes.
"""

# ruff: noqa: F401
from torch_tiled.quant.nf4 import collectives, copies, views  # They register the handlers.
from torch_tiled.quant.nf4.config import NF4Config
from torch_tiled.quant.nf4.layers import NF4Linear
from torch_tiled.quant.nf4.models import linears_to_dense, linears_to_nf4
from torch_tiled.quant.nf4.state import packed_state_dict
from torch_tiled.quant.nf4.tensor import NF4Tensor, dequantize, nf4_linear, packed_of, to_nf4
