"""How a product is cut (`tiles`) and dealt to the cores (`schedules`), and who chooses (`host`)."""
