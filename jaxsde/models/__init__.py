"""Equations, bases and the built-in systems."""
