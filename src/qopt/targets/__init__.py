"""Targets: what a chip takes, each node judged by that, and the partition that follows."""
