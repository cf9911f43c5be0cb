# The arguments of Lightning's Trainer that lpld supports.
accelerator: auto # auto, cpu, gpu
devices: 1 # per node
num_nodes: 1
strategy: auto # auto uses DDP on more than one device; ddp uses it on one device too
max_epochs: auto # 10 in the paper
max_steps: null # optimizer steps
limit_train_batches: null # the maximum number of batches per epoch
accumulate_grad_batches: 1
fast_dev_run: false # true or N: 1 or N steps and test images, without the guard and W&B
check_val_every_n_epoch: 1 # null scores only before and after
log_every_n_steps: 20
deterministic: false # for GPUs; a CPU is always deterministic
enable_progress_bar: true
