"""Measures this machine, so that predictions for it hold."""
