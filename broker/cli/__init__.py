"""The `broker` command.

Scripts run the client commands in loops, so those must start quickly: they import only click and
the standard library. Commands that need the server import it when they run.
"""

from broker.cli.app import main

__all__ = ["main"]
