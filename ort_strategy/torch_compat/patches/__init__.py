"""Changes to torch that hold only while one of our graphs is traced."""
