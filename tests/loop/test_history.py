import numpy as np

from jaxevo.loop.history import History


def test_columns_grow_and_earlier_views_are_unchanged():
    history = History()
    history.extend({"a": np.arange(2)})
    early = history.get_columns()
    history.extend({"a": np.arange(2, 5), "late": np.ones(3)})
    history.extend({"a": np.arange(5, 6)})
    np.testing.assert_array_equal(early["a"], [0, 1])
    np.testing.assert_array_equal(history.get_columns()["a"], range(6))
    np.testing.assert_array_equal(history.get_columns()["late"], [np.nan, np.nan, 1, 1, 1, np.nan])
