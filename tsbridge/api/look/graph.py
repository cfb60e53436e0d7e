"""Draws a chain as a graph."""

from tsbridge.api.base import Base
from tsbridge.chains import graph
from tsbridge.db.lookup import find_job
from tsbridge.errors import InvalidInput
from tsbridge.text import quoted


class Graphs(Base):
    def graph(self, name: str, format: str = "mermaid") -> str:
        """Draw a chain, in the language "mermaid" or "dot"."""
        language = str(format).lower()
        if language not in ("mermaid", "dot"):
            raise InvalidInput(f"--format must be mermaid or dot, not {quoted(format)}")
        with self._opened() as (_, host):
            definition = find_job(host.name, name).definition
        if not definition.is_chain:
            raise InvalidInput(f"the job {name} is not a chain")
        drawing = graph.layout(definition)
        return graph.dot(drawing, name) if language == "dot" else graph.mermaid(drawing)
