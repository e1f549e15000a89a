"""Webhooks: their endpoints, the addresses that they may reach, and delivery."""
