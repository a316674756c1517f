"""Reverse-mode differentiation, from tensor IR to tensor IR."""
