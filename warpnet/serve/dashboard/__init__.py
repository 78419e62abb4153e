"""The dashboard: its page, the readings that it shows, and its controls."""
