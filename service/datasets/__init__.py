"""Data formats in, streamed named batches out."""
