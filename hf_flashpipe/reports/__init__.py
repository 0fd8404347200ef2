"""What people read: tables and model cards."""
