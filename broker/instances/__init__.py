"""VMs: recording what the pollers saw, listing them, and explaining why one is not ready."""
