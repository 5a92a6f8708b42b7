"""mlx-lm's server."""
