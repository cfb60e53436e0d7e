"""Pure parts: parsing and decisions. Nothing here touches the database or a spooler, or reads the clock."""
