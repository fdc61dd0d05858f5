"""What a node stores about claims. It uses only the standard library, so that an unprepare depends on nothing else."""
