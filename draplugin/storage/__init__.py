"""Files and locks that survive crashes and never follow a link. Standard library only."""
