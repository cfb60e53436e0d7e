"""The files and processes through which commands run. Nothing here touches the database."""
