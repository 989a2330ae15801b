"""The strategy of Lightning's Trainer, for `lightning.pytorch` and for `pytorch_lightning`."""
