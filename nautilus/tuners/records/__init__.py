"""What tuning stores, and how a call finds it again."""
