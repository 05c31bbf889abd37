"""Where an operation runs, chosen by the device of its tensors."""
