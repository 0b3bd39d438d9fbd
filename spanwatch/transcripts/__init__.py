"""What is made of a recorded run: a conversation to read, a regression case, or spans to replay."""
