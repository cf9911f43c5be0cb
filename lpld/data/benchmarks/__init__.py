"""The benchmark datasets, read from their official archives as they unpack."""
