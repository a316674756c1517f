"""Runs a compiled program on one rank of a `torch.distributed` group."""
