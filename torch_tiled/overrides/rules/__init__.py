"""The rules that the table names: each says where a call can be cut, and how its parts join.

A rule takes a `Call`. It fills `call.results` or returns results of its own, or else it raises
NoTileFits before it has changed any argument. Outside its tiles it may call any torch op on tensors
of any size, since the patch guards those calls too.
"""
