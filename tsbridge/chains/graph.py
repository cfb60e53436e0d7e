"""Draws a chain. Steps are boxes and ENDs are round; a rule that reads several steps is a node of its own."""

from tsbridge.chains.rules import Chain

MAX_LABEL = 120

Nodes = dict[str, tuple[str, str]]  # id: (kind, label). Ids are made up, so no step's name can be taken for a keyword.
Edges = list[tuple[str, str, str, bool]]  # from, to, label, and whether it is a STOP


def mermaid(chain: Chain) -> str:
    def quote(text: str) -> str:
        return '"' + "".join(f"#{ord(char)};" if char in '"#$&<>`|\\' else char for char in text) + '"'

    shapes = {"step": ("[", "]"), "rule": ("{{", "}}"), "terminal": ("([", "])")}
    nodes, edges = _layout(chain)
    lines = [node + quote(label).join(shapes[kind]) for node, (kind, label) in nodes.items()]
    for source, target, label, stops in edges:
        lines.append(f"{source} {'-.->' if stops else '-->'}{f'|{quote(label)}|' if label else ''} {target}")
    return "flowchart TD\n" + "".join(f"    {line}\n" for line in lines)


def dot(chain: Chain, name: str) -> str:
    def quote(text: str) -> str:
        return '"' + _plain(text).replace("\\", "\\\\").replace('"', '\\"') + '"'

    shapes = {"step": "box", "rule": "hexagon", "terminal": "oval"}
    nodes, edges = _layout(chain)
    lines = [f"{node} [label={quote(label)}, shape={shapes[kind]}];" for node, (kind, label) in nodes.items()]
    for source, target, label, stops in edges:
        lines.append(f"{source} -> {target} [label={quote(label)}{', style=dashed' if stops else ''}];")
    return f"digraph {quote(name)} {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def _layout(chain: Chain) -> tuple[Nodes, Edges]:
    ids = {name: f"s{index}" for index, name in enumerate(chain.steps)}
    nodes: Nodes = {"begin": ("terminal", "BEGIN")} | {node: ("step", name) for name, node in ids.items()}
    edges: Edges = []
    for number, rule in enumerate(chain.rules, 1):
        verb, steps, delay, code = rule.action
        sources = [ids[name] for name in sorted(rule.reads)] or ["begin"]
        source, labels = sources[0], [] if rule.when.strip().upper() == "TRUE" else [_plain(rule.when)]
        if len(sources) > 1:
            source = f"r{number}"
            nodes[source] = ("rule", labels.pop())
            edges += [(step, source, "", False) for step in sources]
        if delay:
            labels.append(f"AFTER {delay // 3600:02}:{delay // 60 % 60:02}:{delay % 60:02}")
        if verb == "STOP":
            labels.append("STOP")
        targets = [f"s{step}" for step in steps]
        if verb == "END":
            targets = [f"end_{targets[0] if steps else code}"]
            nodes[targets[0]] = ("terminal", f"END {chain.steps[steps[0]]}.ERROR_CODE" if steps else f"END {code}")
        edges += [(source, target, ": ".join(labels), verb == "STOP") for target in targets]
    return nodes, edges


def _plain(text: str) -> str:
    line = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    return line if len(line) <= MAX_LABEL else line[: MAX_LABEL - 3] + "..."
