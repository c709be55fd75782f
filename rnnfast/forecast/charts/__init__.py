"""Forecasts as pictures: static charts, and the explorer's page."""
