"""The driver's side of MPS: it reads a claim's config, and asks the MPS pod for control daemons."""
