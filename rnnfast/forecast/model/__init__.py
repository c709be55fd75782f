"""The network, what it is fed, how it is trained and how it forecasts."""
