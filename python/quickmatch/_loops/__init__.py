"""Loops and branches that stay in the graph, with bodies that are recorded and compiled once.

A body that cannot be captured, because it reads a value, draws random numbers or changes a tensor
from outside, runs as a Python loop instead, with the same results.
"""

from quickmatch._loops.control_flow import cond, while_loop
from quickmatch._loops.pure import pure
from quickmatch._loops.scan import scan

__all__ = ["cond", "pure", "scan", "while_loop"]
