"""One reader for each label format. Each converts to 0-based corners."""
