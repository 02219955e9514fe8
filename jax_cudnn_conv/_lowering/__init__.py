"""What the primitives become: rewrites and custom calls on a GPU, and lax elsewhere."""
