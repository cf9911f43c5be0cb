# metrics.csv and TensorBoard, which needs the extra `tensorboard`.
wandb: false
_target_: lightning.pytorch.loggers.TensorBoardLogger
save_dir: auto # the run directory
name: tensorboard
version: ""
default_hp_metric: false
