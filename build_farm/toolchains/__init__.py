"""One sub-package for each compiler. No other package imports one."""
