"""Preparing claims, and cleaning up after they are unprepared. Start reading at prepare.py."""
