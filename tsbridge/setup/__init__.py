"""Sets a home up and changes what is defined in it: init, apply, hosts, doctor and the crontab move."""
