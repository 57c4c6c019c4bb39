"""The speed of the pooling layers on a CPU."""
