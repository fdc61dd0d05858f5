"""What the driver does about a failed GPU: it evicts the pods, resets the GPU, and records all that."""
