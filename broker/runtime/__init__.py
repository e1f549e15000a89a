"""A process's way to the database: reads, writes, following commits, leased jobs and pruning."""
