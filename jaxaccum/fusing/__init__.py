"""`fuse`: adding in place, in a step that the user wrote."""
