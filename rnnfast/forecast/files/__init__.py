"""Files in and out: a table as people export it, read as series, and a forecast written as CSV."""
