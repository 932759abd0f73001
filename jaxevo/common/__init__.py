"""Utilities that are independent of optimization."""
