"""Sequential quadratic programming: its line search, penalties and evidence."""
