"""What a text means: a tool's result, a model's messages and its answer, in each language."""
