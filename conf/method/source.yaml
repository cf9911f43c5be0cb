# Supervised training on the source's labels.
name: source
