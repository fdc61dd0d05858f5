"""Decides each GPU's health. monitor.py gathers XIDs and readings, and xids.py, rules.py and history.py judge them."""
