"""Finds the images, splits and labels in a directory of unknown layout."""
