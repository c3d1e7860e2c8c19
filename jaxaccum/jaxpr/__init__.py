"""Reading and running traced functions. Every pass and every check of a model stands on this."""
