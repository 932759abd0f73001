"""Escape CSV cells so that a spreadsheet displays them as text."""


def escape_formula(name: str) -> str:
    """An apostrophe keeps a spreadsheet from running a user's name as a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@", "'")) else name
