"""How a member's row becomes the arrays of a model."""
