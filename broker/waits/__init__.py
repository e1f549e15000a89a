"""Waiting for one VM or a fleet."""
