"""The contracts between the layers, and the data that crosses them."""
