_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: auto # the number of steps in the run
eta_min: 0.0
