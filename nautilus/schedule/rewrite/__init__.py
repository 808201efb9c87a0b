"""Rewrites of stages that come before any loop is made. `order.py` lists them."""
