"""The strategy of `jaxevo.niching`. To read it, start at `strategy.py`."""
