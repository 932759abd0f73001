"""`Optimizer` and the generation that every interface shares."""
