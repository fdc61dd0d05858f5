"""What people, and the retirer, do to a cluster."""
