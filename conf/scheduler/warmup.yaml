_target_: torch.optim.lr_scheduler.LinearLR
start_factor: 0.01
end_factor: 1.0
total_iters: 100
