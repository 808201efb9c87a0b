"""Search spaces that were measured on a card: storing and replaying them, and training cost models on them."""
