"""What the commands do. `cli` chooses among them."""
