"""Calibrate a float model and write it as a QDQ file, in a target's scheme."""
