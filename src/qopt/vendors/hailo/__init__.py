"""Hailo: the parsed networks of its Dataflow Compiler, and lines for its model scripts."""
