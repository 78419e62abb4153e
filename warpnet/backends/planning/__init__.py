"""What the backends share to run a `Program`."""
