"""A version's files, arranged as the programs that serve it want them. Nothing here loads a model."""
