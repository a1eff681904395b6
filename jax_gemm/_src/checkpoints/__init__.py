"""The quantised weights of other libraries' checkpoints, as exact `QArray`s."""
