"""What a deferred result shares with its views."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.common import history
from torch_tiled.common.locks import fork_safe_lock
from torch_tiled.common.units import format_bytes
from torch_tiled.deferring.graph import boxes, passes, views
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.graph.node import Node, block_bytes
from torch_tiled.deferring.graph.schedule import recent
from torch_tiled.deferring.thresholds import Terms, thread
from torch_tiled.errors import ResultTooLargeError
from torch_tiled.tiling import UNLIMITED, allocate, inside_op, layout, limits_for, statistics

_BANDS_IN_BUDGET, _LEAST_READS_OF_A_BAND = 32, 4

# Held from the read of a node until its successor is in place. With one for each storage, two ops
# that each write one and build the other could wait for ever.
writing = fork_safe_lock()


class Storage:
    """Its elements are those of `node` in row-major order, until it is built."""

    is_blank = False  # A factory made it from no deferred operand, as for a cache or a table.
    touches = 0  # Writes, and reads of small views. Each is slow while it is deferred.
    _built_at = -1
    # The key of the rows that were last read ahead: their offsets, and a span that no cell has.
    _band: Box = ((0, 0),)
    _last_read = 0, 0  # The offset and the span of a small view.

    def __init__(
        self,
        node: Node | None,
        shape: Any = (),
        built: Tensor | None = None,
        *,
        is_large: bool = False,
    ) -> None:
        self.built, self.shape = built, shape
        self._named: Node | None = None
        if node is not None:
            self.terms: Terms = thread.terms
            # A mask of a large result stays deferred with it, though it has fewer bytes.
            self.threshold = min(self.terms.threshold, node.nbytes - 1 if is_large else UNLIMITED)
            self.line = thread.line = thread.line or history.users_line()
            self.outline = torch.empty(math.prod(node.shape), dtype=node.dtype, device="meta")
        self.hold(node)

    def hold(self, node: Node | None) -> None:
        if self._named is not None:
            self._named.holders -= 1
        self.node = self._named = node
        while isinstance(self._named, views.Strided):
            self._named = self._named.source
        if self._named is not None:
            self._named.holders += 1

    def __del__(self) -> None:
        self.hold(None)

    def read_ahead(self, start: int, span: int) -> None:
        """If this read of a small view follows the last, as in a loop, computes a band of rows."""
        (last, last_span), self._last_read, node = self._last_read, (start, span), self.node
        if node is None or not node.shape or span != last_span or not 0 < start - last <= 2 * span:
            return
        in_a_buffer = limits_for(node.device).max_bytes // 8  # As for a cell.
        most = min(self.terms.budget // _BANDS_IN_BUDGET, block_bytes(node.device), in_a_buffer)
        width = node.shape[-1]
        if not (count := most // (width * node.dtype.itemsize)):
            return
        length = boxes.power_of_two_below(count) * width
        first = start - start % length
        stop = min(first + length, math.prod(node.shape))
        if start + span <= stop and length >= _LEAST_READS_OF_A_BAND * span:
            rows = views.Geometry([(stop - first) // width, width], [width, 1], first)
            self._band = (first, stop), (-1, -1)
            recent.add(node, self._band, passes.dense(views.viewed(node, rows)))

    def from_band(self, view: Tensor) -> Tensor | None:
        """The view's values, if they have been read ahead. They must not be written."""
        (first, stop), start = (band := self._band)[0], int(view.storage_offset())
        node, span = self.node, layout.span(view)
        if node is None or not first <= start < start + span <= stop or view.numel() > span:
            return None
        if (rows := recent.get(node, band)) is None:
            return None
        self._last_read = start, span
        found = rows.as_strided(view.shape, view.stride(), start - first)
        return internals.with_lazy_signs_of(view, found)

    def fits(self) -> bool:
        """Whether stock torch could have allocated it."""
        if (node := self.node) is None or node.device.type == "cpu":
            return node is None or passes.has_room(node.nbytes, node.device)
        try:
            with inside_op():
                allocate("", node.shape, node.dtype, node.device)
        except ResultTooLargeError:
            return False
        return True

    def was_deferred_in_forward(self) -> bool:
        """Whether a checkpoint is running again the ops that met it before it was built."""
        node = internals.running_autograd_node() if torch.is_grad_enabled() else None
        return node is not None and internals.number_of(node) < self._built_at

    def build(self, why: str = "it has no rule") -> Tensor:
        with writing:
            if (node := self.node) is not None:
                built = self._allocate(node)
                passes.fill([built], [node])
                self.built, self._built_at = built, internals.next_autograd_number()
                self.hold(None)
                statistics.note_build(passes.label(), why, self.shape)
        assert self.built is not None
        return self.built

    def _allocate(self, node: Node) -> Tensor:
        try:
            with torch.inference_mode(False):  # So that it can be written in either mode.
                return allocate(passes.label(), node.shape, node.dtype, node.device)
        except ResultTooLargeError as error:
            room = str(error).partition(", but ")[2].rpartition(". Pass ")[0]
            raise ResultTooLargeError(
                f"{passes.label()} needs the whole of a deferred result of shape {[*self.shape]}, "
                f"which takes {format_bytes(node.nbytes)}, but {room}. It was made at {self.line} "
                f"and is needed at {history.users_line()}. Take a slice or a reduction of it first."
            ) from None
