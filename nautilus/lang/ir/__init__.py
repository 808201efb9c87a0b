"""Expressions and algorithms: the forms that every later step reads."""
