# Supervised training on the target's labels: the upper bound.
name: oracle
