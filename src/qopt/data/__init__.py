"""Inputs for a model, read from files one at a time."""
