"""What a node remembers about claims. Standard library only: a release depends on nothing else."""
