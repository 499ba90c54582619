"""Batches that size themselves: try, and on "too big" free the try and halve.

`sizing` runs the tries and remembers what worked. During a try, `meter` checks each torch op's
`forecast` against a `tiling.ledger.Ledger`, to which the tiled ops report by themselves. It
also tells a `journal` what to undo before the next try.
"""
