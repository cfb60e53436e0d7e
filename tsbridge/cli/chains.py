"""The command that draws a chain."""

from typing import Annotated

from typer import Option

from tsbridge.api.chains import Chains
from tsbridge.cli.common import Name


def graph(name: Name, format: Annotated[str, Option(metavar="mermaid|dot", help="The language.")] = "mermaid") -> None:
    """Print a chain as a Mermaid or DOT graph.

    Example: tsbridge graph backup --format dot
    """
    print(Chains().graph(name, format), end="")
