"""Removing what `helm uninstall` leaves behind, either by the retirer or by hand."""
