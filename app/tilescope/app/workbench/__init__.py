"""The Workbench page: one experiment, its controls and its views."""
