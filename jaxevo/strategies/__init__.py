"""Search algorithms behind the `Strategy` contract."""
