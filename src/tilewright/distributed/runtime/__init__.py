"""Runs a host program on one rank of a `torch.distributed` group."""
