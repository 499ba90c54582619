"""Units for `Job.cost`, in multiply-adds of a matrix product. Each is for one element."""

PASS = 100  # A pass over memory, as one elementwise op of torch makes.
SORT = 20 * PASS  # About a pass for each halving of a row of a million.
