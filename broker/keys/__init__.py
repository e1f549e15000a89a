"""Minion keys: the trust rules, their decisions, and what operators do to keys."""
