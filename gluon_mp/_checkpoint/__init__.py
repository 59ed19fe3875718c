"""What is stored of a run: the archive, its records, and the pickles of stock trainers."""
