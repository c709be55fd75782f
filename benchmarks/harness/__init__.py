"""How a row is checked, timed, stored and shown, whatever its suite."""
