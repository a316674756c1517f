"""What a kernel does, and how long that takes on a target."""
