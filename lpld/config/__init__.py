"""Typed configs. Nothing here imports PyTorch, so that invalid settings are refused at once."""
