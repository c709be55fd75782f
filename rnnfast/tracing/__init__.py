"""From a step written in ordinary torch code to a cell's graph: record it, sort its values, lower it, gather tensors."""
