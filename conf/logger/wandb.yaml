# metrics.csv and Lightning's WandbLogger, which is offline unless WANDB_API_KEY is set.
wandb: true
project: null # by default $WANDB_PROJECT, or lpld
group: null # by default the sweep's directory name
name: null # in a sweep, by default the method and the swept values
images: false # true uploads a few target images with their pseudo labels
