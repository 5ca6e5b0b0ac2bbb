"""From a weight's values to the form in which it is stored."""
