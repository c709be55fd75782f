"""A recurrent cell as a graph, and all that is derived from it. Both back ends compile what they find here."""
