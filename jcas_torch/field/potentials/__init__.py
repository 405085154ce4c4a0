"""The terms of the field's energy."""
