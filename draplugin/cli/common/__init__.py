"""What several commands share: flags, exit codes and output."""
