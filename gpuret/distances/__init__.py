"""Features x features -> distances. A method names the one that it uses."""
