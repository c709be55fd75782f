"""From a problem to its programs: how threads divide it, where its values lie, and which stages run when."""
