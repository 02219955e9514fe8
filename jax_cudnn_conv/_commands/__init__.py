"""What `python -m jax_cudnn_conv` can do."""
