"""Places a chain's graph in rows, from top to bottom."""

from collections import defaultdict
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from statistics import fmean

from tsbridge.chains.graph import Edge, Layout, Node, NodeKind

LONGEST_LABEL = 24
LETTER_WIDTH = 7.6
HEIGHTS = {NodeKind.STEP: 44, NodeKind.TERMINAL: 24, NodeKind.RULE: 12}
ROW_GAP = 26
COLUMN_GAP = 14


@dataclass
class Box:
    """A node, or without one a point that keeps room for a long edge. `x` and `y` are its centre."""

    node: Node | None
    width: float = 0
    height: float = 0
    label: str = ""
    x: float = 0
    y: float = 0
    above: list["Box"] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Line:
    edge: Edge
    path: str


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    boxes: list[Box]
    lines: list[Line]


def draw(layout: Layout) -> Drawing:
    depths = _depths(layout)
    boxes = {node.id: _box(node) for node in layout.nodes}
    rows: dict[int, list[Box]] = defaultdict(list)
    for name, box in boxes.items():
        rows[depths[name]].append(box)

    routes = []
    for edge in layout.edges:
        route = [boxes[edge.source]]
        for depth in range(depths[edge.source] + 1, depths[edge.target]):
            route.append(Box(None))
            rows[depth].append(route[-1])
        route.append(boxes[edge.target])
        if depths[edge.source] < depths[edge.target]:
            for upper, lower in pairwise(route):
                lower.above.append(upper)
        routes.append(route)

    width, height = _place([rows[depth] for depth in sorted(rows)])
    lines = [Line(edge, _path(route)) for edge, route in zip(layout.edges, routes, strict=True)]
    return Drawing(round(width), round(height), list(boxes.values()), lines)


def _depths(layout: Layout) -> dict[str, int]:
    """Each node goes below all that lead to it. Rules may form a loop, which is cut where it is found."""
    sources: dict[str, set[str]] = {node.id: set() for node in layout.nodes}
    for edge in sorted(layout.edges, key=lambda edge: edge.is_dashed):
        # A STOP is between steps that run side by side, so a dashed edge counts only where it is the one way in.
        if not edge.is_dashed or not sources[edge.target]:
            sources[edge.target].add(edge.source)
    while True:
        try:
            order = list(TopologicalSorter(sources).static_order())
            break
        except CycleError as error:
            loop = error.args[1]
            sources[loop[-1]].remove(loop[-2])
    depths: dict[str, int] = {}
    for name in order:
        depths[name] = max((depths[source] + 1 for source in sources[name]), default=0)
    return depths


def _box(node: Node) -> Box:
    height = HEIGHTS[node.kind]
    if node.kind == NodeKind.RULE:
        return Box(node, height, height)
    label = _shortened(node.label)
    text_width = len(label) * LETTER_WIDTH
    if node.kind == NodeKind.STEP:
        return Box(node, max(112, round(text_width) + 24), height, label)
    return Box(node, round(text_width) + 16, height, label)


def _shortened(label: str) -> str:
    """Like names mostly differ at one end, so the middle goes."""
    if len(label) <= LONGEST_LABEL:
        return label
    half = LONGEST_LABEL // 2
    return f"{label[: half - 1]}…{label[-half:]}"


def _place(rows: list[list[Box]]) -> tuple[float, float]:
    """Centre each row, with each box near those that lead to it. Return the size of the whole."""
    widths = [sum(box.width + COLUMN_GAP for box in row) for row in rows]
    whole = max(widths)
    top = 2.0
    for row, width in zip(rows, widths, strict=True):
        row.sort(key=lambda box: fmean(upper.x for upper in box.above) if box.above else whole)
        height = max(box.height for box in row)
        left = (whole - width + COLUMN_GAP) / 2
        for box in row:
            box.x = left + box.width / 2
            box.y = top + height / 2
            if box.node is None:
                box.height = height
            left += box.width + COLUMN_GAP
        top += height + ROW_GAP
    return whole, top


def _path(route: list[Box]) -> str:
    first = route[0]
    path = f"M{first.x:g} {first.y + first.height / 2:g}"
    for upper, lower in pairwise(route):
        start = upper.y + upper.height / 2
        end = lower.y - lower.height / 2
        if lower.y <= upper.y:
            # An edge that does not go down, as a STOP may not, comes in from below.
            end = lower.y + lower.height / 2
            path += f"C{upper.x:g} {start + ROW_GAP:g} {lower.x:g} {end + ROW_GAP:g} {lower.x:g} {end:g}"
            continue
        middle = (start + end) / 2
        path += f"C{upper.x:g} {middle:g} {lower.x:g} {middle:g} {lower.x:g} {end:g}"
        if lower.node is None:
            path += f"v{lower.height:g}"
    return path
