"""Loads programs from files, TileFoundry's included."""

from tilewright.loader.files import load, split_selector

__all__ = ["load", "split_selector"]
