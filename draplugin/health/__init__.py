"""From evidence to a verdict on each GPU, as pure functions, and the monitor that feeds them."""
