"""How the shipped weights are made: simulated series, and one seeded run of training on them."""
