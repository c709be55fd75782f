"""The order in which waiting threads resume, chosen so that those that diverged meet again."""

import networkx as nx


def priorities(program):
    """Return a rank for the first step of each basic block.

    A block ranks after all that can reach it other than by a loop's back edge, and what follows a loop ranks after
    the whole loop. Running the lowest rank first then reconverges threads wherever the compiler put the blocks.
    """
    steps, targets = program.steps, program.targets
    starts = {0, *targets.values(), *(pc + 1 for pc, step in enumerate(steps[:-1]) if step.run is None)}
    starts = sorted(starts)
    graph = nx.DiGraph()
    graph.add_nodes_from(starts)
    for start, end in zip(starts, [*starts[1:], len(steps)], strict=True):
        if end - 1 in targets:
            graph.add_edge(start, targets[end - 1])
        if end < len(steps) and (steps[end - 1].run or steps[end - 1].guard):
            graph.add_edge(start, end)

    def ordered(part):
        loops = nx.condensation(part)
        for loop in nx.lexicographical_topological_sort(loops, key=lambda loop: min(loops.nodes[loop]["members"])):
            members = loops.nodes[loop]["members"]
            head = min(members, key=lambda start: (members.issuperset(graph.predecessors(start)), start))
            yield head
            if len(members) > 1:
                yield from ordered(nx.DiGraph(part.subgraph(members - {head})))

    return {start: rank for rank, start in enumerate(ordered(graph))}
