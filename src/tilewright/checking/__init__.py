"""What `check` holds compiled code to: inputs, reference results and tolerances."""
