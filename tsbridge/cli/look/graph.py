"""The command `graph`."""

from typing import Annotated

from typer import Option

from tsbridge.api.look.graph import Graphs
from tsbridge.cli.common import Name


def graph(name: Name, format: Annotated[str, Option(metavar="mermaid|dot", help="The language.")] = "mermaid") -> None:
    """Print a chain as a Mermaid or DOT graph.

    Example: tsbridge graph backup --format dot
    """
    print(Graphs().graph(name, format), end="")
