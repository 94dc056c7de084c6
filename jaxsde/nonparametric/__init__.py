"""Drift and diffusivity as curves with bands, from local time."""
