"""Widgets and plots. Each module is imported by the call that shows it."""
