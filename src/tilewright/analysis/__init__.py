"""What a program costs as written: counts, memory, roofline and a predicted timeline.

`sites` walks the program once and counts; `footprint` and `liveness` fold over what it built.
`kernels`, `usage` and `timeline` bring in the target. `result` holds all that, and `document`
turns it into plain data.
"""

from tilewright.analysis.result import Analysis

__all__ = ["Analysis"]
