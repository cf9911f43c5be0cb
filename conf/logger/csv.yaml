# metrics.csv alone.
wandb: false
