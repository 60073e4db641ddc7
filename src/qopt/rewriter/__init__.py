"""Rewrite a graph for a target: passes, rules, edits, and the check that nothing changed."""
