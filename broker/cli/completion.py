"""Shell completion of commands, options and the names of VMs."""

import click
from click import shell_completion

from broker.cli import options


@click.command()
@click.argument("shell", type=options.one_of(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and VMs.

    \b
    Examples, for the shell's start-up file:
      eval "$(broker completion bash)"
      broker completion fish | source
    """
    root = context.find_root().command
    shell_completion.shell_complete(root, {}, "broker", "_BROKER_COMPLETE", f"{shell}_source")
