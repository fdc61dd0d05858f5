"""The driver: it offers GPUs and prepares claims. The only layer that joins the GPUs and the cluster."""
