"""What a work directory holds: the measurements, their store, and the result."""
