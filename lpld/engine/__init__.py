"""The LightningModules, the DataModule, the callbacks and the Trainer. No other package imports Lightning."""
