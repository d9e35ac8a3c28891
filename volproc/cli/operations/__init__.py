"""The commands that compute an output. Each turns its flags into a call of the operation of its name."""
