"""`Rows` as tensor operations, and the link to autograd."""
