"""SSH host keys: which ones to trust for a VM, and under which names to serve them."""
