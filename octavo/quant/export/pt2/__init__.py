"""Export to `torch.export` programs."""
