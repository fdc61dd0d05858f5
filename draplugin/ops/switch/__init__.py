"""Moving nodes from NVIDIA's device plugin or DRA driver to draplugin, and back."""
