"""The inference command."""
