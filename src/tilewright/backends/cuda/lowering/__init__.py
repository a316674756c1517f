"""Lowers a host program for a GPU: its launches reshaped, then each as a tile program."""
