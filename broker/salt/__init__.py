"""What runs outside the broker: the Salt master's engine, and the guest script."""
