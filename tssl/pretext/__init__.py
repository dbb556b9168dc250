"""Samplers and losses of the temporal tasks: pure functions, and the batches built from them."""
