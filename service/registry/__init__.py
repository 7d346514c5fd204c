"""What is stored: the database, the blobs and the numbered versions."""
