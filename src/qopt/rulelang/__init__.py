"""The rule language: parse rule files, match their patterns and evaluate their bodies."""
