"""The one route from a traced function to a lowered program."""
