"""From a step in ordinary torch code to a cell's graph: record it, sort its values, lower it, gather its tensors."""
