"""The graph behind a deferred result, and how its blocks are computed. It knows no `Deferred`.

node.py       the contract of a node: which boxes of its operands a box needs, and how to compute it
schedule.py   the steps for one block, in order, and the buffers that they reuse
passes.py     the choice of blocks, and the walk over them
folds.py      reductions over the blocks of a pass
fusion.py     which ops of a pass join in one kernel, which kernels.py compiles and checks
patterns.py   graphs that a tuned kernel can compute
foresight.py  gradients that a pass has computed before autograd asks for them
boxes.py      ranges of indices
The other modules hold one kind of node each.
"""
