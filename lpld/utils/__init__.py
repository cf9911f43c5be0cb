"""Helpers that import no other part of lpld."""
