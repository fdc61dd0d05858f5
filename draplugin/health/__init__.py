"""Decides each GPU's health. Start at monitor.py. The rules are in xids.py, rules.py and history.py."""
