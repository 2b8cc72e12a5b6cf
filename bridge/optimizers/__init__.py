"""What is known of each optimizer: its slots and settings, in torch and in Optax."""
