"""Reading data: the standard sets, a user's folders, tables and tensors, and their `Schema`."""
