"""The pytrees that stand for an operand, and the arithmetic of their formats and groups."""
