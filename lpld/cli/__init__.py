"""The command line. Only this package composes Hydra configs, and it imports PyTorch only to run a job."""
