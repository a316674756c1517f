"""The names that TileFoundry files import."""
