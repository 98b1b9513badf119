"""From no start to the best fit of every model and K."""
