"""Draws a chain. Steps are boxes and ENDs are round; a rule that reads several steps is a node of its own."""

from dataclasses import dataclass, field
from enum import StrEnum

from tsbridge.chains.after import Dependencies
from tsbridge.chains.outline import outline_of
from tsbridge.chains.rules import Chain, RuleAction, Verb
from tsbridge.jobs.definitions import Definition
from tsbridge.text import clip

MAX_LABEL = 120
BEGIN = "begin"


class NodeKind(StrEnum):
    STEP = "step"
    RULE = "rule"
    TERMINAL = "terminal"


@dataclass(frozen=True)
class Node:
    id: str  # it is made up, so that no step's name can be taken for a keyword
    kind: NodeKind
    label: str


@dataclass(frozen=True)
class Edge:
    source: str
    target: str
    label: str = ""
    is_dashed: bool = False  # it is a STOP, or leads from a step to its clean-up


@dataclass(frozen=True)
class Layout:
    nodes: list[Node] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)


def layout(definition: Definition) -> Layout:
    outline = outline_of(definition)
    ids = {name: f"s{index}" for index, name in enumerate(outline.steps)}
    drawing = Layout([Node(BEGIN, NodeKind.TERMINAL, "BEGIN")])
    drawing.nodes.extend(Node(node, NodeKind.STEP, name) for name, node in ids.items())
    if isinstance(outline, Dependencies):
        _add_dependencies(drawing, outline, ids)
    else:
        _add_rules(drawing, outline, ids)
    for clean_up, undone in outline.undoes.items():
        drawing.edges.append(Edge(ids[undone], ids[clean_up], "clean-up", is_dashed=True))
    return Layout(list(dict.fromkeys(drawing.nodes)), list(dict.fromkeys(drawing.edges)))


def _add_dependencies(drawing: Layout, outline: Dependencies, ids: dict[str, str]) -> None:
    for name in outline.steps:
        if not outline.waits_for[name]:
            drawing.edges.append(Edge(BEGIN, ids[name]))
        drawing.edges.extend(Edge(ids[earlier], ids[name]) for earlier in outline.after[name])


def _add_rules(drawing: Layout, chain: Chain, ids: dict[str, str]) -> None:
    for rule in chain.rules:
        sources = [ids[name] for name in sorted(rule.reads)] or [BEGIN]
        labels = []
        if len(sources) > 1:
            source = f"r{rule.number}"
            drawing.nodes.append(Node(source, NodeKind.RULE, _one_line(rule.when)))
            drawing.edges.extend(Edge(step, source) for step in sources)
        else:
            source = sources[0]
            if rule.when.strip().upper() != "TRUE":
                labels.append(_one_line(rule.when))

        action = rule.action
        if action.delay:
            labels.append(f"AFTER {action.delay // 3600:02}:{action.delay // 60 % 60:02}:{action.delay % 60:02}")
        if action.verb == Verb.STOP:
            labels.append("STOP")
        if action.verb == Verb.END:
            end = _end_node(chain, action)
            drawing.nodes.append(end)
            targets = [end.id]
        else:
            targets = [ids[chain.steps[step]] for step in action.steps]
        drawing.edges.extend(Edge(source, target, ": ".join(labels), action.verb == Verb.STOP) for target in targets)


def _end_node(chain: Chain, action: RuleAction) -> Node:
    if action.steps:
        step = action.steps[0]
        return Node(f"end_s{step}", NodeKind.TERMINAL, f"END {chain.steps[step]}.ERROR_CODE")
    return Node(f"end_{action.code}", NodeKind.TERMINAL, f"END {action.code}")


def _one_line(text: str) -> str:
    words = "".join(char if char.isprintable() else " " for char in text).split()
    return clip(" ".join(words), MAX_LABEL)


def mermaid(drawing: Layout) -> str:
    def quote(text: str) -> str:
        return '"' + "".join(f"#{ord(char)};" if char in '"#$&<>`|\\' else char for char in text) + '"'

    brackets = {NodeKind.STEP: ("[", "]"), NodeKind.RULE: ("{{", "}}"), NodeKind.TERMINAL: ("([", "])")}
    lines = []
    for node in drawing.nodes:
        opening, closing = brackets[node.kind]
        lines.append(f"{node.id}{opening}{quote(node.label)}{closing}")
    for edge in drawing.edges:
        arrow = "-.->" if edge.is_dashed else "-->"
        label = f"|{quote(edge.label)}|" if edge.label else ""
        lines.append(f"{edge.source} {arrow}{label} {edge.target}")
    return "flowchart TD\n" + _indented(lines)


def dot(drawing: Layout, name: str) -> str:
    def quote(text: str) -> str:
        return '"' + _one_line(text).replace("\\", "\\\\").replace('"', '\\"') + '"'

    shapes = {NodeKind.STEP: "box", NodeKind.RULE: "hexagon", NodeKind.TERMINAL: "oval"}
    lines = [f"{node.id} [label={quote(node.label)}, shape={shapes[node.kind]}];" for node in drawing.nodes]
    for edge in drawing.edges:
        style = ", style=dashed" if edge.is_dashed else ""
        lines.append(f"{edge.source} -> {edge.target} [label={quote(edge.label)}{style}];")
    return f"digraph {quote(name)} {{\n{_indented(lines)}}}\n"


def _indented(lines: list[str]) -> str:
    return "".join(f"    {line}\n" for line in lines)
