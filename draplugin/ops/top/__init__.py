"""`draplugin top`: asks each node for its GPUs' usage, and names the pods that hold them."""
