"""Callbacks that act after an optimizer step, in the order in which the Trainer lists them."""
