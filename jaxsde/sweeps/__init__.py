"""Sweeps over parameters and replicates, on every core, device and host."""
