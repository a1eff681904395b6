"""The parts of the chat program, which `python -m examples.smollm` starts."""
