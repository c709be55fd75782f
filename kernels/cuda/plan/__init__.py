"""Chooses kernels and lays out their memory: pure functions of a problem and a device's limits."""
