"""The page that `tsbridge report` writes. `render` puts it together from the other modules and the templates."""
