"""What runs a traced function in another way than it was written. Each pass has a folder."""
