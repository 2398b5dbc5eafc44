"""Programs that are read without being run: TorchScript, torch.export and fx."""
