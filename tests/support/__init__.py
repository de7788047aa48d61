"""Black-box helpers shared by the functional and interop tests."""
