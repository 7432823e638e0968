"""The portable engines: the mechanisms' heavy work in the array API, with linear memory."""
