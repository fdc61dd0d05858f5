"""The logic behind the operator's commands, and behind the retirer."""
