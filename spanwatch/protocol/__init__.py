"""What agents and servers say to each other: steps, stamps, stream messages, flags and refusals."""
