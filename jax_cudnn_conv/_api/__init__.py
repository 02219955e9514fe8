"""The public functions: from checked arguments in any layout to one description."""
