"""Decides what may be done to a run: policy, orders, the fuse, and the signals that go out."""
